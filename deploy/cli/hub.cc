#include "deploy/cli/hub.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "proto/model_files/hub_cache.h"
#include "proto/runtime/files.h"

namespace tandem {
namespace {

constexpr size_t kMaxPageBytes = size_t{64} << 20;
constexpr int kMaxPages = 100;

absl::StatusOr<std::string> ReadToken() {
  std::optional<std::string> token = FirstVariable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  std::string source = "HF_TOKEN";
  if (!token) {
    source = FirstVariable({"HF_TOKEN_PATH"}).value_or(HubHome() / "token");
    token = ReadTextFile(source).value_or("");
  }
  absl::StripAsciiWhitespace(&*token);
  if (!std::ranges::all_of(*token, absl::ascii_isgraph)) {
    return absl::InvalidArgumentError(
        absl::StrCat(source, " holds spaces or other characters that no token has"));
  }
  return *token;
}

// Throws Json::exception if `page` is not a list of files and folders.
void AddFiles(const Json& page, HubListing& listing) {
  for (const Json& entry : page.get_ref<const Json::array_t&>()) {
    if (entry.at("type") != "file") continue;
    const bool large = entry.contains("lfs") && !entry["lfs"].is_null();
    const Json& content = large ? entry["lfs"] : entry;
    const HubFile file{.name = entry.at("path").get<std::string>(),
                       .hash = content.at("oid").get<std::string>(),
                       .size = static_cast<int64_t>(content.at("size").get_ref<const uint64_t&>())};
    listing.files[file.name] = file;
  }
}

}  // namespace

absl::StatusOr<Hub> Hub::Open(const ModelReference& model) {
  Hub hub;
  hub.model_ = model;
  hub.endpoint_ = FirstVariable({"HF_ENDPOINT"}).value_or("https://huggingface.co");
  while (hub.endpoint_.ends_with('/')) hub.endpoint_.pop_back();
  if (!hub.endpoint_.starts_with("https://") && !hub.endpoint_.starts_with("http://")) {
    return absl::InvalidArgumentError(absl::StrCat("HF_ENDPOINT is \"", hub.endpoint_,
                                                   "\"; it must start with https:// or http://"));
  }
  ASSIGN_OR_RETURN(hub.token_, ReadToken());
  return hub;
}

absl::StatusOr<HubListing> Hub::List() {
  const std::string api = absl::StrCat(endpoint_, "/api/models/", model_.name);
  const std::string what = absl::StrCat("the answer from ", api);
  HubListing listing;
  try {
    std::string url = absl::StrCat(api, "/revision/", EscapeSegment(model_.revision));
    ASSIGN_OR_RETURN(std::string text, GetPage(url));
    ASSIGN_OR_RETURN(const Json info, ParseJson(text, what));
    listing.commit = info.at("sha").get<std::string>();
    if (!IsHash(listing.commit, 40)) {
      return absl::DataLossError(absl::StrCat(what, " has a malformed commit"));
    }
    url = absl::StrCat(api, "/tree/", listing.commit, "?recursive=true");
    for (int pages = 0; !url.empty(); ++pages) {
      if (pages == kMaxPages) {
        return absl::DataLossError(absl::StrCat(what, " has over ", kMaxPages, " pages"));
      }
      ASSIGN_OR_RETURN(text, GetPage(url));
      ASSIGN_OR_RETURN(const Json page, ParseJson(text, what));
      AddFiles(page, listing);
    }
  } catch (const Json::exception& error) {
    return absl::DataLossError(absl::StrCat(what, " is malformed: ", error.what()));
  }
  return listing;
}

absl::Status Hub::Fetch(std::string_view commit, std::string_view name, int64_t offset,
                        const BodySink& sink) {
  std::string url = absl::StrCat(endpoint_, "/", model_.name, "/resolve/", commit);
  for (const std::string_view segment : absl::StrSplit(name, '/')) {
    absl::StrAppend(&url, "/", EscapeSegment(segment));
  }
  return Get(url, offset, sink).status();
}

absl::StatusOr<HttpResponse> Hub::Get(const std::string& url, int64_t offset,
                                      const BodySink& sink) {
  // The link to a next page may name another host.
  const std::string token = url.starts_with(endpoint_ + "/") ? token_ : "";
  ASSIGN_OR_RETURN(HttpResponse response,
                   http_.Get({.url = url, .token = token, .offset = offset}, sink));
  if (!response.ok()) return Explain(url, response);
  return response;
}

absl::StatusOr<std::string> Hub::GetPage(std::string& url) {
  std::string body;
  const auto append = [&](int64_t /*offset*/, std::string_view bytes) {
    body += bytes;
    if (body.size() <= kMaxPageBytes) return absl::OkStatus();
    return absl::DataLossError(absl::StrCat(url, " sends over ", kMaxPageBytes, " bytes"));
  };
  ASSIGN_OR_RETURN(const HttpResponse response, Get(url, 0, append));
  url = response.next_page;
  return body;
}

absl::Status Hub::Explain(const std::string& url, const HttpResponse& response) const {
  const char* token_advice = token_.empty() ? "set HF_TOKEN to a token that has access"
                                            : "check that your token (HF_TOKEN) has access";
  if (response.error_code == "GatedRepo") {
    return absl::PermissionDeniedError(absl::StrCat(model_.name, " is gated: accept its terms at ",
                                                    endpoint_, "/", model_.name, ", then ",
                                                    token_advice));
  }
  if (response.error_code == "RevisionNotFound") {
    return absl::NotFoundError(
        absl::StrCat(model_.name, " has no revision \"", model_.revision, "\" (see --revision)"));
  }
  // The hub answers 401 for a model that does not exist, so as not to reveal the private ones.
  if (url.starts_with(endpoint_ + "/api/") && (response.status == 401 || response.status == 404)) {
    return absl::NotFoundError(absl::StrCat(model_.name, " is neither a folder nor a model at ",
                                            endpoint_, "; check the name, or if it is private, ",
                                            token_advice));
  }
  const std::string message = absl::StrCat(url, " answered HTTP ", response.status);
  if (response.status == 401 || response.status == 403) {
    return absl::PermissionDeniedError(
        absl::StrCat(message, "; if the model is private or gated, ", token_advice));
  }
  const bool is_temporary = response.status == 429 || response.status >= 500;
  return is_temporary ? absl::UnavailableError(message) : absl::UnknownError(message);
}

}  // namespace tandem
