#include "proto/runtime/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <csignal>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "proto/model_files/hub_cache.h"
#include "proto/runtime/files.h"

namespace tandem {
namespace {

std::string TakeOpenSslError() {
  const char* reason = ERR_reason_error_string(ERR_peek_error());
  ERR_clear_error();
  return reason != nullptr ? reason : "unknown error";
}

// Without this OpenSSL would ask on the terminal for the password of an encrypted key.
int NoPassword(char* /*buffer*/, int /*size*/, int /*writing*/, void* /*data*/) { return 0; }

// Returns 1, as OpenSSL does, if the file holds the key of the context's certificate.
int UseMatchingKeyFile(SSL_CTX* context, const char* path) {
  if (SSL_CTX_use_PrivateKey_file(context, path, SSL_FILETYPE_PEM) != 1) return 0;
  return SSL_CTX_check_private_key(context);
}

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

  // Keeps a file's text in `pem`, and has `load` give the file to OpenSSL.
  const auto load_file = [&](const char* flag_suffix, const std::string& path, std::string& pem,
                             auto load) -> absl::Status {
    const std::string flag = absl::StrCat(flag_prefix, flag_suffix);
    ASSIGN_OR_RETURN(pem, ReadTextFile(path), _.SetPrepend() << flag << ": ");
    if (load(context, ExpandHome(path).c_str()) == 1) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrCat(
        flag, ": cannot use ", path, " (unencrypted PEM is needed): ", TakeOpenSslError()));
  };
  TlsFiles& pem = identity->pem_;
  RETURN_IF_ERROR(
      load_file("cert", files.certificate, pem.certificate, SSL_CTX_use_certificate_chain_file));
  RETURN_IF_ERROR(load_file("key", files.key, pem.key, UseMatchingKeyFile));
  if (files.authority.empty()) return identity;
  RETURN_IF_ERROR(load_file("ca", files.authority, pem.authority, SSL_CTX_load_verify_file));
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  return identity;
}

ssl_st* TlsIdentity::NewServerSession() const {
  SSL* session = SSL_new(context_.get());
  CHECK(session != nullptr) << TakeOpenSslError();
  SSL_set_accept_state(session);
  return session;
}

ssl_st* TlsIdentity::NewClientSession() const {
  SSL* session = SSL_new(context_.get());
  CHECK(session != nullptr) << TakeOpenSslError();
  SSL_set_connect_state(session);
  CHECK_EQ(SSL_set1_host(session, kClusterName), 1);
  return session;
}

}  // namespace tandem
