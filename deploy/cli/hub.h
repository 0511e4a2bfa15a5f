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

// One model on the hub at HF_ENDPOINT. It waits and tries again when the hub is busy or a transfer
// breaks off. If the network stays down, it fails with Unavailable. Not thread-safe.
class Hub {
 public:
  static absl::StatusOr<Hub> Open(const ModelReference& model);

  // The same hub, for another thread.
  Hub NewConnection() const;

  absl::StatusOr<HubListing> List();
  // Gives `sink` the bytes [begin, end) of a file, in order and each once.
  absl::Status Fetch(std::string_view commit, const HubFile& file, int64_t begin, int64_t end,
                     const BodySink& sink);

 private:
  Hub() = default;
  absl::StatusOr<HttpResponse> Get(GetRequest request, const BodySink& sink);
  // Returns the body at `url`, and replaces `url` with that of the next page, or with nothing.
  absl::StatusOr<std::string> GetPage(std::string& url);
  absl::Status Explain(const std::string& url, const HttpResponse& response) const;

  ModelReference model_;
  std::string endpoint_;
  std::string token_;
  HttpClient http_;
};

}  // namespace tandem
