#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

struct ssl_ctx_st;
struct ssl_st;

namespace tandem {

// Every certificate inside a cluster must name this host, since addresses come and go.
inline constexpr char kClusterName[] = "tandem";

// Three PEM files: their paths, or in TlsIdentity::pem their contents.
struct TlsFiles {
  std::string certificate;
  std::string key;
  std::string authority;  // If set, the other side must show a certificate that this one signed.
};

// A certificate and its key, checked and ready for use. Thread-safe.
class TlsIdentity {
 public:
  // Returns null if no file is named. Errors name the flags `flag_prefix` + "cert", "key" and "ca".
  static absl::StatusOr<std::shared_ptr<const TlsIdentity>> Load(const TlsFiles& files,
                                                                 std::string_view flag_prefix);

  // The contents of the files.
  const TlsFiles& pem() const { return pem_; }

  // OpenSSL's state for one new connection, which the caller owns. A client accepts only a server
  // whose certificate names kClusterName.
  ssl_st* NewServerSession() const;
  ssl_st* NewClientSession() const;

 private:
  TlsFiles pem_;
  std::shared_ptr<ssl_ctx_st> context_;
};

}  // namespace tandem
