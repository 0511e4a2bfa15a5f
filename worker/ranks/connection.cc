#include "worker/ranks/connection.h"

#include <poll.h>
#include <unistd.h>

#include <boost/asio/post.hpp>
#include <boost/asio/read.hpp>
#include <boost/asio/write.hpp>
#include <boost/endian/conversion.hpp>
#include <cstdint>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"

namespace tandem {
namespace {

namespace asio = boost::asio;
using boost::system::error_code;

// A message's header is this number, "tndm" in ASCII, and then the size of the message. Both are
// big-endian and take four bytes.
constexpr uint32_t kMagic = 0x746e646d;

absl::Status ConnectionStatus(const error_code& error) {
  if (!error) return absl::OkStatus();
  if (error.category() == asio::error::get_ssl_category()) {
    return absl::PermissionDeniedError(
        absl::StrCat("TLS failed: ", error.message(), " (see --cluster-cert)"));
  }
  return absl::UnavailableError("it closed its connection");
}

absl::Status NotARank() {
  return absl::InvalidArgumentError("it does not speak the protocol of ranks");
}

// Tells Asio how much to move in one system call. Its default would stop at 64 KiB.
size_t AsMuchAsPossible(const error_code& error, size_t /*moved*/) { return error ? 0 : SIZE_MAX; }

}  // namespace

// Keeps the connection alive during an operation. All operations share this one type of handler,
// so that Asio's templates are compiled once.
struct RankConnection::Completion {
  void operator()(const error_code& error = {}, size_t /*moved*/ = 0) {
    done(ConnectionStatus(error));
  }

  std::shared_ptr<RankConnection> connection;
  Done done;
};

RankConnection::RankConnection(Socket socket) : socket_(std::move(socket)) {}

void RankConnection::Handshake(const TlsIdentity* tls, asio::ssl::stream_base::handshake_type side,
                               Done done) {
  error_code ignored;  // A broken socket shows in the first read.
  std::ignore = socket_.set_option(asio::ip::tcp::no_delay(true), ignored);
  std::ignore = socket_.non_blocking(true, ignored);
  Completion completion = {shared_from_this(), std::move(done)};
  if (tls == nullptr) {
    asio::post(socket_.get_executor(), std::move(completion));
    return;
  }
  const bool is_server = side == asio::ssl::stream_base::server;
  tls_stream_.emplace(socket_, is_server ? tls->NewServerSession() : tls->NewClientSession());
  tls_stream_->async_handshake(side, std::move(completion));
}

void RankConnection::Write(std::span<const std::byte> bytes, Done done) {
  const asio::const_buffer buffer(bytes.data(), bytes.size());
  Completion completion = {shared_from_this(), std::move(done)};
  if (tls_stream_) {
    asio::async_write(*tls_stream_, buffer, &AsMuchAsPossible, std::move(completion));
  } else {
    asio::async_write(socket_, buffer, &AsMuchAsPossible, std::move(completion));
  }
}

void RankConnection::Read(std::span<std::byte> bytes, Done done) {
  const asio::mutable_buffer buffer(bytes.data(), bytes.size());
  Completion completion = {shared_from_this(), std::move(done)};
  if (tls_stream_) {
    asio::async_read(*tls_stream_, buffer, &AsMuchAsPossible, std::move(completion));
  } else {
    asio::async_read(socket_, buffer, &AsMuchAsPossible, std::move(completion));
  }
}

std::span<const std::byte> RankConnection::TryWrite(std::span<const std::byte> bytes) {
  error_code ignored;
  return bytes.subspan(socket_.write_some(asio::const_buffer(bytes.data(), bytes.size()), ignored));
}

std::span<std::byte> RankConnection::TryRead(std::span<std::byte> bytes) {
  error_code ignored;
  const asio::mutable_buffer buffer(bytes.data(), bytes.size());
  return bytes.subspan(socket_.read_some(buffer, ignored));
}

void RankConnection::Send(const v1::RankMessage& message, Done done) {
  decltype(header_) header;
  boost::endian::store_big_u32(&header[0], kMagic);
  boost::endian::store_big_u32(&header[4], message.ByteSizeLong());
  std::string bytes(header.begin(), header.end());
  bytes += message.SerializeAsString();
  outgoing_.push_back({std::move(bytes), std::move(done)});
  if (outgoing_.size() == 1) WriteFirstOutgoing();
}

void RankConnection::WriteFirstOutgoing() {
  Write(std::as_bytes(std::span(outgoing_.front().bytes)), [this](const absl::Status& status) {
    Done done = std::move(outgoing_.front().done);
    outgoing_.pop_front();
    if (!outgoing_.empty()) WriteFirstOutgoing();
    if (done) done(status);
  });
}

void RankConnection::Receive(size_t max_bytes, OnMessage on_message) {
  Read(std::as_writable_bytes(std::span(header_)),
       [this, max_bytes, on_message = std::move(on_message)](const absl::Status& status) mutable {
         if (!status.ok()) return on_message(status);
         ReceiveBody(max_bytes, std::move(on_message));
       });
}

void RankConnection::ReceiveBody(size_t max_bytes, OnMessage on_message) {
  const uint32_t magic = boost::endian::load_big_u32(&header_[0]);
  const uint32_t size = boost::endian::load_big_u32(&header_[4]);
  if (magic != kMagic || size > max_bytes) return on_message(NotARank());
  body_.resize(size);
  Read(std::as_writable_bytes(std::span(body_)),
       [this, on_message = std::move(on_message)](const absl::Status& status) mutable {
         if (!status.ok()) return on_message(status);
         v1::RankMessage message;
         if (!message.ParseFromString(body_)) return on_message(NotARank());
         on_message(std::move(message));
       });
}

void RankConnection::HangUp() {
  error_code ignored;
  std::ignore = socket_.shutdown(Socket::shutdown_send, ignored);
}

void RankConnection::Close() {
  error_code ignored;
  std::ignore = socket_.close(ignored);
}

// Asio cannot tell this without reading, so the kernel is asked directly.
bool RankConnection::OtherSideHungUp() {
  pollfd hang_up = {.fd = socket_.native_handle(), .events = POLLRDHUP};
  return TEMP_FAILURE_RETRY(poll(&hang_up, 1, /*timeout=*/0)) != 0;
}

}  // namespace tandem
