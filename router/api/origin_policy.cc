#include "router/api/origin_policy.h"

#include <arpa/inet.h>

#include <algorithm>
#include <array>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace tandem {
namespace {

constexpr std::string_view kAny = "*";
constexpr std::string_view kAfterScheme = "://";

std::string Quoted(std::string_view text) {
  return absl::StrCat("\"", absl::CHexEscape(text.substr(0, 200)), "\"");
}

// An origin as a browser writes it: in lower case, without a final slash or the scheme's own port.
std::string NormalOrigin(std::string_view given) {
  const std::string lower = absl::AsciiStrToLower(absl::StripAsciiWhitespace(given));
  std::string_view origin = lower;
  if (!origin.ends_with(kAfterScheme)) absl::ConsumeSuffix(&origin, "/");
  if (origin.starts_with("http://")) absl::ConsumeSuffix(&origin, ":80");
  if (origin.starts_with("https://")) absl::ConsumeSuffix(&origin, ":443");
  return std::string(origin);
}

// What follows the scheme; empty if there is none.
std::string_view AuthorityOf(std::string_view origin) {
  const size_t at = origin.find(kAfterScheme);
  return at == origin.npos ? "" : origin.substr(at + kAfterScheme.size());
}

// The name in HOST or HOST:PORT, in lower case. An IPv6 address keeps its brackets.
std::string NameOf(std::string_view host) {
  const size_t end = host.starts_with('[') ? host.find(']') + 1 : host.find(':');
  return absl::AsciiStrToLower(absl::StripSuffix(host.substr(0, end), "."));
}

bool IsAddress(std::string_view name) {
  in_addr ignored{};
  return name.starts_with('[') || inet_pton(AF_INET, std::string(name).c_str(), &ignored) == 1;
}

// Nobody can register such a name. Containers and Kubernetes Services are called by them.
bool IsPrivateName(std::string_view name) {
  constexpr std::array kSuffixes = {".localhost", ".internal", ".svc", ".cluster.local"};
  const auto has_suffix = [&](std::string_view suffix) { return name.ends_with(suffix); };
  return !absl::StrContains(name, '.') || std::ranges::any_of(kSuffixes, has_suffix);
}

}  // namespace

absl::StatusOr<OriginPolicy> OriginPolicy::Make(const Options& options) {
  OriginPolicy policy;
  policy.checks_host_ = options.checks_host;
  for (const std::string& given : options.origins) {
    const std::string origin = NormalOrigin(given);
    const bool is_whole = absl::StrContains(origin, kAfterScheme) &&
                          AuthorityOf(origin).find_first_of("/*? ") == std::string::npos;
    if (!is_whole && origin != kAny && origin != "null") {
      return absl::InvalidArgumentError(absl::StrCat(
          "--allowed-origins has ", Quoted(given),
          "; give a scheme, a whole name and any port, as in http://localhost:3000, or * for all"));
    }
    policy.origins_.insert(origin);
  }
  for (const std::string& given : options.hosts) {
    const std::string_view host = absl::StripAsciiWhitespace(given);
    if (host != kAny && host.find_first_of("/* ") != host.npos) {
      return absl::InvalidArgumentError(
          absl::StrCat("--allowed-hosts has ", Quoted(given),
                       "; give a whole name, as in llm.example.com, or * for all"));
    }
    policy.hosts_.insert(NameOf(host));
  }
  return policy;
}

bool OriginPolicy::IsOwnName(std::string_view name) const {
  return IsAddress(name) || name == "localhost" || hosts_.contains(name);
}

bool OriginPolicy::AllowsOrigin(const RequestSource& request) const {
  const std::string origin = NormalOrigin(request.origin);
  if (origins_.contains(kAny) || origins_.contains(origin)) return true;
  // A proxy may serve a page and this API under one name. Browsers say so only for HTTPS and
  // localhost, which cannot be rebound.
  if (request.fetch_site == "same-origin") return true;
  const std::string_view authority = AuthorityOf(origin);
  return absl::EqualsIgnoreCase(authority, request.host) && IsOwnName(NameOf(authority));
}

absl::Status OriginPolicy::Check(const RequestSource& request) const {
  if (!request.origin.empty() && !AllowsOrigin(request)) {
    return absl::PermissionDeniedError(
        absl::StrCat("Origin is ", Quoted(request.origin),
                     "; a web page may call this server only if --allowed-origins names it"));
  }
  if (!checks_host_ || request.is_forwarded || hosts_.contains(kAny)) return absl::OkStatus();
  const std::string name = NameOf(request.host);
  if (IsOwnName(name) || IsPrivateName(name)) return absl::OkStatus();
  return absl::PermissionDeniedError(
      absl::StrCat("Host is ", Quoted(request.host),
                   "; a server on loopback answers to that name only if --allowed-hosts has it"));
}

bool IsLoopback(const std::string& host) {
  const std::string_view without_brackets = absl::StripSuffix(absl::StripPrefix(host, "["), "]");
  boost::asio::io_context context;
  boost::asio::ip::tcp::resolver resolver(context);
  boost::system::error_code error;
  const auto found = resolver.resolve(without_brackets, /*service=*/"0",
                                      boost::asio::ip::tcp::resolver::numeric_service, error);
  const auto is_loopback = [](const auto& entry) {
    return entry.endpoint().address().is_loopback();
  };
  return !error && std::all_of(found.begin(), found.end(), is_loopback);
}

}  // namespace tandem
