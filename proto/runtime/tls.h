#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

struct ssl_st;

namespace tandem {

class FileWatch;

// Every certificate inside a cluster must name this host, since addresses come and go.
inline constexpr char kClusterName[] = "tandem";

// Three PEM files: their paths, or in TlsIdentity::pem their contents.
struct TlsFiles {
  std::string certificate;
  std::string key;
  std::string authority;  // If set, the other side must show a certificate that this one signed.
};

// A certificate and its key, checked and ready for use. When their files change, new connections
// get the new ones. Thread-safe.
class TlsIdentity {
 public:
  using Subscriber = std::function<void(const TlsFiles& pem)>;

  // Returns null if no file is named. Errors name the flags `flag_prefix` + "cert", "key" and "ca".
  static absl::StatusOr<std::shared_ptr<const TlsIdentity>> Load(const TlsFiles& files,
                                                                 std::string_view flag_prefix);
  ~TlsIdentity();

  // The contents of the files that are in force.
  TlsFiles pem() const;
  // Gives `subscriber` those contents now, and after every reload. It must not call this object.
  void Subscribe(Subscriber subscriber) const;

  // OpenSSL's state for one new connection, which the caller owns. A client accepts only a server
  // whose certificate names kClusterName.
  ssl_st* NewServerSession() const;
  ssl_st* NewClientSession() const;

 private:
  class State;

  TlsIdentity();

  const std::unique_ptr<State> state_;
  std::unique_ptr<FileWatch> watch_;  // Its thread uses `state_`.
};

}  // namespace tandem
