#include "proto/runtime/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include <csignal>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "proto/model_files/hub_cache.h"
#include "proto/runtime/file_watch.h"
#include "proto/runtime/files.h"
#include "proto/runtime/mutex.h"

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

// The files as they were at one time.
struct TlsSnapshot {
  TlsFiles pem;
  std::shared_ptr<SSL_CTX> context;
};

absl::StatusOr<TlsSnapshot> ReadTlsSnapshot(const TlsFiles& files, std::string_view flag_prefix) {
  TlsSnapshot snapshot;
  snapshot.context = {SSL_CTX_new(TLS_method()), SSL_CTX_free};
  SSL_CTX* context = snapshot.context.get();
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
  TlsFiles& pem = snapshot.pem;
  RETURN_IF_ERROR(
      load_file("cert", files.certificate, pem.certificate, SSL_CTX_use_certificate_chain_file));
  RETURN_IF_ERROR(load_file("key", files.key, pem.key, UseMatchingKeyFile));
  if (files.authority.empty()) return snapshot;
  RETURN_IF_ERROR(load_file("ca", files.authority, pem.authority, SSL_CTX_load_verify_file));
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  return snapshot;
}

// Why peers would refuse the context's certificate, or null if they would not. Only a certificate
// of the cluster comes with the authority and the name that peers will check.
const char* FindCertificateFault(SSL_CTX* context, bool of_cluster) {
  X509* certificate = SSL_CTX_get0_certificate(context);
  if (X509_cmp_current_time(X509_get0_notAfter(certificate)) < 0) return "certificate has expired";
  if (X509_cmp_current_time(X509_get0_notBefore(certificate)) > 0) {
    return "certificate is not yet valid";
  }
  if (!of_cluster) return nullptr;
  if (X509_check_host(certificate, kClusterName, 0, 0, nullptr) != 1) {
    return "certificate does not name DNS:tandem";
  }
  STACK_OF(X509)* chain = nullptr;
  SSL_CTX_get0_chain_certs(context, static_cast<void*>(&chain));
  const std::unique_ptr<X509_STORE_CTX, void (*)(X509_STORE_CTX*)> check(X509_STORE_CTX_new(),
                                                                         X509_STORE_CTX_free);
  CHECK_EQ(X509_STORE_CTX_init(check.get(), SSL_CTX_get_cert_store(context), certificate, chain),
           1);
  if (X509_verify_cert(check.get()) == 1) return nullptr;
  ERR_clear_error();
  return "certificate is not signed by a valid authority of --cluster-ca";
}

}  // namespace

class TlsIdentity::State {
 public:
  // A certificate that peers would refuse never replaces one that is in force.
  absl::Status Load(const TlsFiles& files, std::string_view flag_prefix) {
    ASSIGN_OR_RETURN(TlsSnapshot next, ReadTlsSnapshot(files, flag_prefix));
    const char* fault = FindCertificateFault(next.context.get(), !files.authority.empty());
    const MutexLock lock(mutex_);
    if (fault != nullptr && current_.context != nullptr) {
      return absl::InvalidArgumentError(
          absl::StrCat(flag_prefix, "cert: cannot use ", files.certificate, ": the ", fault));
    }
    current_ = std::move(next);
    for (const Subscriber& subscriber : subscribers_) subscriber(current_.pem);
    return absl::OkStatus();
  }

  TlsFiles pem() {
    const MutexLock lock(mutex_);
    return current_.pem;
  }

  void Subscribe(Subscriber subscriber) {
    const MutexLock lock(mutex_);
    subscriber(current_.pem);
    subscribers_.push_back(std::move(subscriber));
  }

  // The session keeps its context alive across a reload.
  SSL* NewSession() {
    const MutexLock lock(mutex_);
    SSL* session = SSL_new(current_.context.get());
    CHECK(session != nullptr) << TakeOpenSslError();
    return session;
  }

 private:
  Mutex mutex_;
  TlsSnapshot current_ ABSL_GUARDED_BY(mutex_);
  std::vector<Subscriber> subscribers_ ABSL_GUARDED_BY(mutex_);
};

TlsIdentity::TlsIdentity() : state_(std::make_unique<State>()) {}

TlsIdentity::~TlsIdentity() = default;

absl::StatusOr<std::shared_ptr<const TlsIdentity>> TlsIdentity::Load(const TlsFiles& files,
                                                                     std::string_view flag_prefix) {
  std::vector<std::string> paths = {files.certificate, files.key, files.authority};
  std::erase(paths, "");
  if (paths.empty()) return nullptr;
  std::signal(SIGPIPE, SIG_IGN);  // OpenSSL writes to sockets without MSG_NOSIGNAL.
  std::shared_ptr<TlsIdentity> identity(new TlsIdentity);
  const auto load = [&state = *identity->state_, files, prefix = std::string(flag_prefix)] {
    return state.Load(files, prefix);
  };
  ASSIGN_OR_RETURN(identity->watch_, FileWatch::Start(std::move(paths), load));
  return identity;
}

TlsFiles TlsIdentity::pem() const { return state_->pem(); }

void TlsIdentity::Subscribe(Subscriber subscriber) const {
  state_->Subscribe(std::move(subscriber));
}

ssl_st* TlsIdentity::NewServerSession() const {
  SSL* session = state_->NewSession();
  SSL_set_accept_state(session);
  return session;
}

ssl_st* TlsIdentity::NewClientSession() const {
  SSL* session = state_->NewSession();
  SSL_set_connect_state(session);
  CHECK_EQ(SSL_set1_host(session, kClusterName), 1);
  return session;
}

}  // namespace tandem
