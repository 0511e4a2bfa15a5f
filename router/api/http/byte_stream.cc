#include "router/api/http/byte_stream.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/socket.h>

#include <cerrno>

#include "absl/log/check.h"

namespace tandem {

ByteStream::ByteStream(int socket, const TlsIdentity* identity) : socket_(socket) {
  if (identity == nullptr) return;
  tls_ = {identity->NewServerSession(), SSL_free};
  CHECK_EQ(SSL_set_fd(tls_.get(), socket), 1);
}

ssize_t ByteStream::Send(std::span<const std::byte> bytes) {
  awaits_input_ = false;
  if (tls_ == nullptr) return send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
  size_t moved = 0;
  const int result = tls_failed_ ? 0 : SSL_write_ex(tls_.get(), bytes.data(), bytes.size(), &moved);
  return AsSocketResult(result, moved);
}

ssize_t ByteStream::Receive(std::span<std::byte> bytes) {
  awaits_input_ = true;
  if (tls_ == nullptr) return recv(socket_, bytes.data(), bytes.size(), 0);
  size_t moved = 0;
  const int result = tls_failed_ ? 0 : SSL_read_ex(tls_.get(), bytes.data(), bytes.size(), &moved);
  return AsSocketResult(result, moved);
}

void ByteStream::EndSending() {
  if (tls_ != nullptr && !tls_failed_) SSL_shutdown(tls_.get());
  ERR_clear_error();
  shutdown(socket_, SHUT_WR);
}

ssize_t ByteStream::AsSocketResult(int result, size_t moved) {
  if (result == 1) return static_cast<ssize_t>(moved);
  const int error = tls_failed_ ? SSL_ERROR_SSL : SSL_get_error(tls_.get(), result);
  tls_failed_ = error == SSL_ERROR_SSL;
  ERR_clear_error();
  if (error == SSL_ERROR_ZERO_RETURN) return 0;
  awaits_input_ = error == SSL_ERROR_WANT_READ;
  const bool must_wait = error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE;
  errno = must_wait ? EAGAIN : ECONNRESET;
  return -1;
}

}  // namespace tandem
