#pragma once

#include <sys/types.h>

#include <cstddef>
#include <memory>
#include <span>

#include "proto/runtime/tls.h"

namespace tandem {

// The server's side of a non-blocking socket that it does not own, in the clear or through TLS.
// The handshake happens within the first calls. Results and errno are those of send and recv.
class ByteStream {
 public:
  // A null `identity` means no TLS.
  ByteStream(int socket, const TlsIdentity* identity);

  // After EAGAIN, the next call must start with the same bytes.
  ssize_t Send(std::span<const std::byte> bytes);
  ssize_t Receive(std::span<std::byte> bytes);
  // Tells the other side that no more will be sent.
  void EndSending();

  // What to poll for after EAGAIN: under TLS, a send may wait for input and a receive for room.
  bool awaits_input() const { return awaits_input_; }

 private:
  // Turns the result of OpenSSL's read or write into that of recv or send.
  ssize_t AsSocketResult(int result, size_t moved);

  int socket_;
  std::shared_ptr<ssl_st> tls_;
  bool awaits_input_ = false;
  bool tls_failed_ = false;  // OpenSSL must not be called for this connection again.
};

}  // namespace tandem
