#include "deploy/cli/hub.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "proto/model_files/hub_cache.h"
#include "proto/runtime/files.h"
#include "proto/runtime/logging.h"

namespace tandem {
namespace {

constexpr size_t kMaxPageBytes = size_t{64} << 20;
constexpr int kMaxPages = 100;
// A transfer is given up after this many tries in a row that got no further.
constexpr int kMaxTriesWithoutProgress = 3;
constexpr absl::Duration kReconnectDelay = absl::Milliseconds(500);
// A busy hub gets the tries and the doubling pauses that huggingface_hub gives it.
constexpr int kMaxBusyTries = 6;
constexpr absl::Duration kFirstBusyPause = absl::Seconds(1);
constexpr absl::Duration kLongestBusyPause = absl::Seconds(8);
constexpr absl::Duration kLongestAskedWait = absl::Minutes(10);

bool IsBusy(const HttpResponse& response) {
  return response.status == 408 || response.status == 429 || response.status >= 500;
}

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
  hub.model_ = {RepositoryOf(model.name), model.revision};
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

Hub Hub::NewConnection() const {
  Hub hub;
  hub.model_ = model_;
  hub.endpoint_ = endpoint_;
  hub.token_ = token_;
  return hub;
}

absl::Status Hub::Fetch(std::string_view commit, const HubFile& file, int64_t begin, int64_t end,
                        const BodySink& sink) {
  GetRequest request = {.url = absl::StrCat(endpoint_, "/", model_.name, "/resolve/", commit)};
  for (const std::string_view segment : absl::StrSplit(file.name, '/')) {
    absl::StrAppend(&request.url, "/", EscapeSegment(segment));
  }
  if (end < file.size) request.end = end;
  int64_t have = begin;
  bool cut_short = false;
  // A server that ignores the range sends bytes before and after those that are wanted.
  const auto take_wanted = [&](int64_t offset, std::string_view bytes) -> absl::Status {
    const int64_t last = offset + std::ssize(bytes);
    if (last > file.size) {
      return absl::DataLossError(
          absl::StrCat("the hub sent more than the ", file.size, " bytes of ", file.name));
    }
    if (const int64_t stop = std::min(last, end); stop > have) {
      RETURN_IF_ERROR(sink(have, bytes.substr(have - offset, stop - have)));
      have = stop;
    }
    cut_short = last > end;
    return cut_short ? absl::CancelledError() : absl::OkStatus();
  };
  for (int fruitless = 0; have < end;) {
    absl::SleepFor(kReconnectDelay * fruitless);
    request.offset = have;
    absl::Status status = Get(request, take_wanted).status();
    if (!status.ok() && !absl::IsUnavailable(status) && !cut_short) return status;
    fruitless = have > request.offset ? 0 : fruitless + 1;
    if (fruitless == kMaxTriesWithoutProgress) {
      return absl::UnavailableError(
          absl::StrCat(file.name, " broke off after ", have, " of ", file.size, " bytes (",
                       status.ok() ? "the hub sent no more" : status.message(),
                       "); run the command again to resume"));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<HttpResponse> Hub::Get(GetRequest request, const BodySink& sink) {
  // The link to a next page may name another host.
  if (request.url.starts_with(endpoint_ + "/")) request.token = token_;
  absl::Duration pause = kFirstBusyPause;
  for (int tries = 1;; ++tries) {
    ASSIGN_OR_RETURN(HttpResponse response, http_.Get(request, sink));
    if (response.ok()) return response;
    if (!IsBusy(response)) return Explain(request.url, response);
    const absl::Duration wait = response.retry_after.value_or(pause);
    const std::string answer = absl::StrCat(request.url, " answered HTTP ", response.status);
    if (wait > kLongestAskedWait) {
      return absl::ResourceExhaustedError(absl::StrCat(
          answer, " and asks for a wait of ", absl::FormatDuration(wait), "; try again then"));
    }
    if (tries == kMaxBusyTries) {
      return absl::ResourceExhaustedError(
          absl::StrCat(answer, " ", tries, " times; run the command again later to resume"));
    }
    PrintNote(absl::StrCat(answer, "; trying again in ", absl::FormatDuration(wait)));
    absl::SleepFor(wait);
    pause = std::min(2 * pause, kLongestBusyPause);
  }
}

absl::StatusOr<std::string> Hub::GetPage(std::string& url) {
  std::string body;
  const auto append = [&](int64_t /*offset*/, std::string_view bytes) {
    body += bytes;
    if (body.size() <= kMaxPageBytes) return absl::OkStatus();
    return absl::DataLossError(absl::StrCat(url, " sends over ", kMaxPageBytes, " bytes"));
  };
  absl::StatusOr<HttpResponse> response = Get({.url = url}, append);
  for (int tries = 1; absl::IsUnavailable(response.status()) && tries < kMaxTriesWithoutProgress;
       ++tries) {
    absl::SleepFor(kReconnectDelay * tries);
    body.clear();
    response = Get({.url = url}, append);
  }
  RETURN_IF_ERROR(response.status());
  url = response->next_page;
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
  return absl::UnknownError(message);
}

}  // namespace tandem
