#pragma once

#include <sys/types.h>

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

struct ssl_ctx_st;
struct ssl_st;

namespace tandem {

// Every certificate inside a cluster must name this host, since addresses come and go.
inline constexpr char kClusterName[] = "tandem";

// Paths of PEM files.
struct TlsFiles {
  std::string certificate;
  std::string key;
  std::string authority;  // If set, the other side must show a certificate that this one signed.
};

// A certificate and its key, checked and ready for use. Thread-safe.
class TlsIdentity {
 public:
  // Null if no file is named. Errors name the flags `flag_prefix` + "cert", "key" and "ca".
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

// Sends and receives on a non-blocking socket that it does not own, in the clear or through TLS.
// The handshake happens along the way. Results and errno are those of send and recv.
class ByteStream {
 public:
  enum class Side { kClient, kServer };

  explicit ByteStream(int socket = -1) : socket_(socket) {}
  // A null `identity` means no TLS.
  ByteStream(int socket, const TlsIdentity* identity, Side side);

  // After EAGAIN, the next call must start with the same bytes.
  ssize_t Send(std::span<const std::byte> bytes);
  ssize_t Receive(std::span<std::byte> bytes);
  // Tells the other side that no more will be sent.
  void EndSending();

  // What to poll for after EAGAIN: under TLS, a send may wait for input and a receive for room.
  bool awaits_input() const { return awaits_input_; }
  // Why TLS failed, if it has.
  const std::string& failure() const { return failure_; }

 private:
  ssize_t Interpret(int result, size_t moved);

  int socket_;
  std::shared_ptr<ssl_st> tls_;
  bool awaits_input_ = false;
  std::string failure_;
};

}  // namespace tandem
