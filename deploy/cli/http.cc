#include "deploy/cli/http.h"

#include <curl/curl.h>
#include <unistd.h>

#include <optional>

#include "absl/log/check.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "proto/model_files/hub_cache.h"

namespace tandem {
namespace {

constexpr long kConnectSeconds = 15;
constexpr long kDefaultStallSeconds = 30;
constexpr long kMaxRedirects = 10;

struct Transfer {
  CURL* curl;
  const BodySink& sink;
  int64_t requested_offset;
  int64_t received = 0;
  absl::Status status;
};

int StatusOf(CURL* curl) {
  long status = 0;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
  return static_cast<int>(status);
}

std::string HeaderOf(CURL* curl, const char* name) {
  curl_header* header = nullptr;
  const bool found = curl_easy_header(curl, name, 0, CURLH_HEADER, -1, &header) == CURLHE_OK;
  return found ? header->value : "";
}

// Picks URL from `<URL>; rel="next"`, which may be one of several links.
std::string NextPage(const std::string& links) {
  for (const std::string_view link : absl::StrSplit(links, '<')) {
    if (absl::StrContains(link, "rel=\"next\"")) return std::string(link.substr(0, link.find('>')));
  }
  return "";
}

// From Retry-After, which is seconds or a date, or else from the hub's `RateLimit: "api";r=0;t=55`.
std::optional<absl::Duration> RetryAfter(CURL* curl) {
  curl_off_t seconds = 0;
  if (!HeaderOf(curl, "Retry-After").empty()) {
    curl_easy_getinfo(curl, CURLINFO_RETRY_AFTER, &seconds);
    return absl::Seconds(seconds);
  }
  if (StatusOf(curl) != 429) return std::nullopt;
  const std::string limit = HeaderOf(curl, "RateLimit");
  for (const std::string_view field : absl::StrSplit(limit, ';')) {
    if (field.starts_with("t=") && absl::SimpleAtoi(field.substr(2), &seconds)) {
      return absl::Seconds(seconds);
    }
  }
  return std::nullopt;
}

size_t OnBody(char* bytes, size_t /*one*/, size_t count, void* context) {
  Transfer& transfer = *static_cast<Transfer*>(context);
  const HttpResponse response{.status = StatusOf(transfer.curl)};
  if (!response.ok()) return CURL_WRITEFUNC_ERROR;  // An error's body is of no use.
  const int64_t start = response.status == 206 ? transfer.requested_offset : 0;
  transfer.status = transfer.sink(start + transfer.received, {bytes, count});
  transfer.received += static_cast<int64_t>(count);
  return transfer.status.ok() ? count : CURL_WRITEFUNC_ERROR;
}

// libcurl's own default lies in the build environment, and lacks certificates that an operator
// adds.
std::optional<std::string> CertificateFile() {
  if (auto file = FirstVariable({"SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"})) {
    return file;
  }
  for (const char* file : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"}) {
    if (access(file, R_OK) == 0) return file;
  }
  return std::nullopt;
}

long StallSeconds() {
  long seconds = 0;
  const bool set =
      absl::SimpleAtoi(FirstVariable({"HF_HUB_DOWNLOAD_TIMEOUT"}).value_or(""), &seconds);
  return set && seconds > 0 ? seconds : kDefaultStallSeconds;
}

}  // namespace

HttpClient::HttpClient() : curl_(curl_easy_init(), curl_easy_cleanup) { CHECK(curl_ != nullptr); }

absl::StatusOr<HttpResponse> HttpClient::Get(const GetRequest& request, const BodySink& sink) {
  CURL* curl = curl_.get();
  Transfer transfer{.curl = curl, .sink = sink, .requested_offset = request.offset};
  char detail[CURL_ERROR_SIZE] = "";
  curl_easy_setopt(curl, CURLOPT_URL, request.url.c_str());
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "tandem");
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_REDIR_PROTOCOLS_STR,
                   request.url.starts_with("https:") ? "https" : "http,https");
  curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
  curl_easy_setopt(curl, CURLOPT_MAXREDIRS, kMaxRedirects);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, StallSeconds());
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, detail);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, OnBody);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  if (const auto file = CertificateFile()) curl_easy_setopt(curl, CURLOPT_CAINFO, file->c_str());
  if (const auto folder = FirstVariable({"SSL_CERT_DIR"})) {
    curl_easy_setopt(curl, CURLOPT_CAPATH, folder->c_str());
  }
  if (!request.token.empty()) {
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, request.token.c_str());
  }
  if (request.offset > 0 || request.end) {
    const std::string last = request.end ? absl::StrCat(*request.end - 1) : "";
    curl_easy_setopt(curl, CURLOPT_RANGE, absl::StrCat(request.offset, "-", last).c_str());
  }

  const CURLcode code = curl_easy_perform(curl);
  HttpResponse response{.status = StatusOf(curl),
                        .error_code = HeaderOf(curl, "X-Error-Code"),
                        .next_page = NextPage(HeaderOf(curl, "Link")),
                        .retry_after = RetryAfter(curl)};
  curl_easy_reset(curl);
  if (!transfer.status.ok()) return transfer.status;
  if (code == CURLE_OK || code == CURLE_WRITE_ERROR) return response;
  const std::string message = absl::StrCat("cannot fetch ", request.url, ": ",
                                           *detail != '\0' ? detail : curl_easy_strerror(code));
  if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE) {
    return absl::FailedPreconditionError(
        absl::StrCat(message, "; set SSL_CERT_FILE to a file of the certificates that you trust"));
  }
  return absl::UnavailableError(message);
}

std::string EscapeSegment(std::string_view segment) {
  const std::unique_ptr<char, void (*)(void*)> escaped(
      curl_easy_escape(nullptr, segment.data(), static_cast<int>(segment.size())), curl_free);
  CHECK(escaped != nullptr);
  return escaped.get();
}

}  // namespace tandem
