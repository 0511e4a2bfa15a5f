#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace tandem {

// What a request's header says about where it comes from. Absent fields are empty.
struct RequestSource {
  std::string_view origin;
  std::string_view host;
  std::string_view fetch_site;  // Sec-Fetch-Site, which only a browser can set for a page.
  bool is_forwarded = false;    // It has a field that proxies add.
};

// Keeps web pages from using a server that their visitor's browser can reach. A browser names the
// page in Origin. A page that points its own name at this machine (DNS rebinding) shows in Host.
class OriginPolicy {
 public:
  struct Options {
    std::vector<std::string> origins;  // Such as https://chat.example.com, or * for all.
    std::vector<std::string> hosts;    // Names, or * for all.
    // Only a server on loopback knows every name that it may be called by.
    bool checks_host = false;
  };

  // The default policy refuses pages of other origins, and accepts any Host.
  OriginPolicy() = default;
  static absl::StatusOr<OriginPolicy> Make(const Options& options);

  // PermissionDenied, naming the flag that would let the request in.
  absl::Status Check(const RequestSource& request) const;

 private:
  bool IsOwnName(std::string_view name) const;
  bool AllowsOrigin(const RequestSource& request) const;

  std::set<std::string, std::less<>> origins_;
  std::set<std::string, std::less<>> hosts_;
  bool checks_host_ = false;
};

// Whether a name or an address to listen on reaches this machine alone.
bool IsLoopback(const std::string& host);

}  // namespace tandem
