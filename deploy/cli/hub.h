#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "deploy/cli/http.h"
#include "proto/model_files/model_location.h"

namespace tandem {

struct HubFile {
  std::string name;
  std::string hash;  // SHA-256 for a large file, else Git's SHA-1 of the blob. As the hub gave it.
  int64_t size = 0;
};

// The files of a model at one commit, by path.
struct HubListing {
  std::string commit;
  std::map<std::string, HubFile, std::less<>> files;
};

// One model on the hub at HF_ENDPOINT. Failures that are worth another try are Unavailable.
class Hub {
 public:
  static absl::StatusOr<Hub> Open(const ModelReference& model);

  absl::StatusOr<HubListing> List();
  absl::Status Fetch(std::string_view commit, std::string_view name, int64_t offset,
                     const BodySink& sink);

 private:
  Hub() = default;
  absl::StatusOr<HttpResponse> Get(const std::string& url, int64_t offset, const BodySink& sink);
  // Returns the body at `url`, and replaces `url` with that of the next page, or with nothing.
  absl::StatusOr<std::string> GetPage(std::string& url);
  absl::Status Explain(const std::string& url, const HttpResponse& response) const;

  ModelReference model_;
  std::string endpoint_;
  std::string token_;
  HttpClient http_;
};

}  // namespace tandem
