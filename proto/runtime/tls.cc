#include "proto/runtime/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/socket.h>

#include <cerrno>
#include <csignal>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "proto/model_files/hub_cache.h"
#include "proto/runtime/files.h"

namespace tandem {
namespace {

std::string TakeError() {
  const char* reason = ERR_reason_error_string(ERR_peek_error());
  ERR_clear_error();
  return reason != nullptr ? reason : "unknown error";
}

int NoPassword(char* /*buffer*/, int /*size*/, int /*writing*/, void* /*data*/) { return 0; }

}  // namespace

absl::StatusOr<std::shared_ptr<const TlsIdentity>> TlsIdentity::Load(const TlsFiles& files,
                                                                     std::string_view flag_prefix) {
  if (files.certificate.empty() && files.key.empty() && files.authority.empty()) return nullptr;
  std::signal(SIGPIPE, SIG_IGN);  // OpenSSL writes to sockets without MSG_NOSIGNAL.
  auto identity = std::make_shared<TlsIdentity>();
  identity->context_ = {SSL_CTX_new(TLS_method()), SSL_CTX_free};
  SSL_CTX* context = identity->context_.get();
  SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER |
                                SSL_MODE_RELEASE_BUFFERS);
  SSL_CTX_set_options(context, SSL_OP_NO_RENEGOTIATION | SSL_OP_IGNORE_UNEXPECTED_EOF);
  SSL_CTX_set_num_tickets(context, 0);
  SSL_CTX_set_default_passwd_cb(context, NoPassword);

  const auto use = [&](const char* flag, const std::string& path, std::string& pem,
                       auto load) -> absl::Status {
    const std::string name = absl::StrCat(flag_prefix, flag);
    ASSIGN_OR_RETURN(pem, ReadTextFile(path), _.SetPrepend() << name << ": ");
    if (load(context, ExpandHome(path).c_str()) == 1) return absl::OkStatus();
    return absl::InvalidArgumentError(
        absl::StrCat(name, ": cannot use ", path, " (unencrypted PEM is needed): ", TakeError()));
  };
  const auto load_key = [](SSL_CTX* into, const char* path) {
    return SSL_CTX_use_PrivateKey_file(into, path, SSL_FILETYPE_PEM) == 1
               ? SSL_CTX_check_private_key(into)
               : 0;
  };
  TlsFiles& pem = identity->pem_;
  RETURN_IF_ERROR(
      use("cert", files.certificate, pem.certificate, SSL_CTX_use_certificate_chain_file));
  RETURN_IF_ERROR(use("key", files.key, pem.key, load_key));
  if (files.authority.empty()) return identity;
  RETURN_IF_ERROR(use("ca", files.authority, pem.authority, SSL_CTX_load_verify_file));
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  return identity;
}

ssl_st* TlsIdentity::NewServerSession() const {
  SSL* session = SSL_new(context_.get());
  CHECK(session != nullptr) << TakeError();
  SSL_set_accept_state(session);
  return session;
}

ssl_st* TlsIdentity::NewClientSession() const {
  SSL* session = SSL_new(context_.get());
  CHECK(session != nullptr) << TakeError();
  SSL_set_connect_state(session);
  CHECK_EQ(SSL_set1_host(session, kClusterName), 1);
  return session;
}

ByteStream::ByteStream(int socket, const TlsIdentity* identity, Side side) : socket_(socket) {
  if (identity == nullptr) return;
  tls_ = {side == Side::kServer ? identity->NewServerSession() : identity->NewClientSession(),
          SSL_free};
  CHECK_EQ(SSL_set_fd(tls_.get(), socket), 1) << TakeError();
}

ssize_t ByteStream::Send(std::span<const std::byte> bytes) {
  awaits_input_ = false;
  if (tls_ == nullptr) return send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
  size_t moved = 0;
  const int result =
      failure_.empty() ? SSL_write_ex(tls_.get(), bytes.data(), bytes.size(), &moved) : 0;
  return Interpret(result, moved);
}

ssize_t ByteStream::Receive(std::span<std::byte> bytes) {
  awaits_input_ = true;
  if (tls_ == nullptr) return recv(socket_, bytes.data(), bytes.size(), 0);
  size_t moved = 0;
  const int result =
      failure_.empty() ? SSL_read_ex(tls_.get(), bytes.data(), bytes.size(), &moved) : 0;
  return Interpret(result, moved);
}

void ByteStream::EndSending() {
  if (tls_ != nullptr && failure_.empty()) SSL_shutdown(tls_.get());
  ERR_clear_error();
  shutdown(socket_, SHUT_WR);
}

ssize_t ByteStream::Interpret(int result, size_t moved) {
  if (result == 1) return static_cast<ssize_t>(moved);
  const int error = failure_.empty() ? SSL_get_error(tls_.get(), result) : SSL_ERROR_SYSCALL;
  if (error == SSL_ERROR_SSL) failure_ = TakeError();
  ERR_clear_error();
  if (error == SSL_ERROR_ZERO_RETURN) return 0;
  awaits_input_ = error == SSL_ERROR_WANT_READ;
  errno = awaits_input_ || error == SSL_ERROR_WANT_WRITE ? EAGAIN : ECONNRESET;
  return -1;
}

}  // namespace tandem
