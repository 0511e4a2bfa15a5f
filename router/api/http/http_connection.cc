#include "router/api/http/http_connection.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/read.hpp>
#include <mutex>
#include <optional>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "router/api/http/errors.h"
#include "router/api/http/http_socket.h"
#include "router/api/http/request_body.h"
#include "router/api/openai/openai_api.h"

namespace tandem {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using boost::system::error_code;

constexpr size_t kReadBytes = size_t{16} << 10;
constexpr size_t kWriteBytes = size_t{64} << 10;
// How much of later requests is kept while one is being answered.
constexpr size_t kMaxPipelinedBytes = size_t{1} << 20;
constexpr auto kRefusalTime = std::chrono::milliseconds(2000);

// Whether a proxy has passed the request on. A page can forge a proxy's fields, but on a POST its
// Origin gives it away. On a GET over plain HTTP, a browser sends its languages and no Sec-Fetch-*.
bool IsForwarded(const http::request_header<>& header) {
  constexpr std::array kProxyFields = {"Forwarded",        "Via",       "X-Forwarded-For",
                                       "X-Forwarded-Host", "X-Real-IP", "X-Forwarded-Proto"};
  const auto has = [&](const char* name) { return header.contains(name); };
  const bool may_be_forged =
      header.method() != http::verb::post && has("Accept-Language") && !has("Sec-Fetch-Mode");
  return !may_be_forged && std::ranges::any_of(kProxyFields, has);
}

class StrandMailbox final : public Mailbox {
 public:
  explicit StrandMailbox(asio::any_io_executor strand) : strand_(std::move(strand)) {}

  void Post(absl::AnyInvocable<void()> task) override {
    const std::lock_guard lock(mutex_);
    if (strand_) asio::post(*strand_, std::move(task));
  }
  size_t backlog() const override { return backlog_; }

  void set_backlog(size_t bytes) { backlog_ = bytes; }
  void Close() {
    const std::lock_guard lock(mutex_);
    strand_.reset();
  }

 private:
  std::mutex mutex_;
  std::optional<asio::any_io_executor> strand_;
  std::atomic<size_t> backlog_ = 0;
};

class Connection final : public HttpConnection, public std::enable_shared_from_this<Connection> {
 public:
  Connection(tcp::socket socket, const TlsIdentity* tls, Inference& inference,
             const HttpLimits& limits, OnClosed on_closed)
      : stream_(std::move(socket), tls),
        timer_(socket_.get_executor()),
        mailbox_(std::make_shared<StrandMailbox>(socket_.get_executor())),
        inference_(inference),
        limits_(limits),
        on_closed_(std::move(on_closed)) {}

  void Start() override {
    error_code error;
    if (socket_.non_blocking(true, error) || socket_.set_option(tcp::no_delay(true), error)) {
      return Close();
    }
    ReadHeader();
  }

  void TurnAway() override {
    idle_time_ = std::min(idle_time_, kRefusalTime);
    turned_away_ = true;
    Start();
  }

  void Close() override {
    if (!socket_.is_open()) return;
    pending_.reset();
    turn_.caller = {};
    mailbox_->Close();
    StopTimer();
    error_code ignored;
    std::ignore = socket_.close(ignored);
    on_closed_(this);
  }

  void Reply(const HttpReply& reply) override { QueueReply(reply, absl::Cord(reply.json)); }
  void ReplyWithJson(absl::Cord json) override { QueueReply({}, std::move(json)); }

  void SendEvent(absl::Cord data) override {
    if (!std::exchange(turn_.streaming, true)) {
      turn_.keep_alive &= turn_.chunked;
      QueueHeader(200, absl::StrCat("Content-Type: text/event-stream\r\n"
                                    "Cache-Control: no-cache\r\nX-Accel-Buffering: no\r\n",
                                    turn_.chunked ? "Transfer-Encoding: chunked\r\n" : ""));
    }
    constexpr std::string_view kBefore = "data: ";
    constexpr std::string_view kAfter = "\n\n";
    const size_t size = kBefore.size() + data.size() + kAfter.size();
    if (turn_.chunked) queued_.Append(absl::StrCat(absl::Hex(size), "\r\n"));
    queued_.Append(kBefore);
    queued_.Append(std::move(data));
    queued_.Append(kAfter);
    if (turn_.chunked) queued_.Append("\r\n");
    Flush();
  }

  void EndEvents() override {
    if (turn_.chunked) queued_.Append("0\r\n\r\n");
    turn_.reply_queued = true;
    Flush();
  }

  std::shared_ptr<Mailbox> mailbox() const override { return mailbox_; }

 private:
  // The state of one request and its reply.
  struct Turn {
    bool keep_alive = false;
    bool chunked = false;  // HTTP/1.0 has no chunks: closing the socket ends a stream.
    bool head_only = false;
    bool streaming = false;
    bool reply_queued = false;  // To its last byte.
    Caller caller;
    std::weak_ptr<const void> ticket;  // The caller's. A drain does not wait for a body to come.
    std::string origin;                // Of a web page that may read the reply.
    // If the request is a browser's preflight: the fields that the page wants to send.
    std::optional<std::string> preflight;
  };

  // A completion handler that keeps the connection alive, and does nothing once it is closed.
  template <class... Args>
  auto Then(void (Connection::*step)(Args...)) {
    return [self = shared_from_this(), step](Args... args) {
      if (self->socket_.is_open()) (*self.*step)(args...);
    };
  }

  void RestartTimer() {
    timer_.expires_after(idle_time_);
    timer_.async_wait(Then(&Connection::OnTimer));
  }
  void StopTimer() { timer_.expires_at(asio::steady_timer::time_point::max()); }
  // A wait may have succeeded just before the timer was moved, so only the clock is believed.
  void OnTimer(error_code /*error*/) {
    if (timer_.expiry() <= std::chrono::steady_clock::now()) Close();
  }

  void ReadHeader() {
    turn_ = {};
    if (input_.size() == 0 && input_.capacity() > kReadBytes) input_.shrink_to_fit();
    if (input_.size() == 0) input_lease_.Release();
    parser_.emplace();
    parser_->header_limit(limits_.header_bytes);
    parser_->body_limit(limits_.body_bytes);
    RestartTimer();
    http::async_read_header(stream_, input_, *parser_, Then(&Connection::OnHeader));
  }

  void OnHeader(error_code error, size_t bytes) {
    if (!error && turned_away_) {
      return Reply(ErrorReply(503, absl::StrCat("the server has ", limits_.connections,
                                                " connections open (see --max-connections)")));
    }
    if (!error && !parser_->is_done() && parser_->get().version() >= 11 &&
        boost::beast::iequals(parser_->get()[http::field::expect], "100-continue")) {
      queued_.Append("HTTP/1.1 100 Continue\r\n\r\n");
      Flush();
    }
    if (!error) Identify();
    OnRead(error, bytes);
  }

  // Comes before the body, which is kept only if it will be used.
  void Identify() {
    http::request<RequestBody>& request = parser_->get();
    turn_.caller =
        inference_.Identify(request[http::field::authorization], request["X-Request-Id"]);
    turn_.ticket = std::exchange(turn_.caller.ticket, nullptr);
    const Provenance provenance = {.origin = request[http::field::origin],
                                   .host = request[http::field::host],
                                   .fetch_site = request["Sec-Fetch-Site"],
                                   .is_forwarded = IsForwarded(request)};
    RequestBody::value_type& body = request.body();
    body.refusal = limits_.origins.Check(provenance);
    if (body.refusal.ok()) turn_.origin = provenance.origin;
    if (request.method() == http::verb::options &&
        request.contains("Access-Control-Request-Method")) {
      turn_.preflight = std::string(request["Access-Control-Request-Headers"]);
    }
    body.is_wanted = turn_.caller.access.ok();
    body.lease = MemoryLease(turn_.caller.memory);
  }

  void OnRead(error_code error, size_t /*bytes*/) {
    if (error) return RefuseUnreadable(error);
    if (parser_->is_done()) return Dispatch();
    RestartTimer();
    input_.reserve(kReadBytes);  // Beast reads no more at a time than the buffer has room for.
    http::async_read_some(stream_, input_, *parser_, Then(&Connection::OnRead));
  }

  void RefuseUnreadable(error_code error) {
    if (error == http::error::body_limit) {
      Reply(ErrorReply(413, absl::StrCat("the body is over ", limits_.body_bytes, " bytes")));
    } else if (error == http::error::header_limit || error == http::error::buffer_overflow) {
      Reply(ErrorReply(431, absl::StrCat("the header is over ", limits_.header_bytes, " bytes")));
    } else if (error != http::error::end_of_stream &&
               error.category() == http::make_error_code(http::error::bad_method).category()) {
      Reply(ErrorReply(400, absl::StrCat("the request is not valid HTTP/1.1: ", error.message())));
    } else {
      Close();
    }
  }

  void Dispatch() {
    StopTimer();
    http::request<RequestBody> request = parser_->release();
    turn_.keep_alive = request.keep_alive();
    turn_.chunked = request.version() >= 11;
    turn_.head_only = request.method() == http::verb::head;
    turn_.caller.ticket = turn_.ticket.lock();
    answering_ = true;
    WatchForHangUp();
    RequestBody::value_type& body = request.body();
    if (!body.refusal.ok()) return Reply(ErrorReply(body.refusal));
    if (turn_.preflight) return AnswerPreflight();
    pending_ =
        HandleRequest({.method = turn_.head_only ? "GET" : std::string(request.method_string()),
                       .target = std::string(request.target()),
                       .body = std::move(body.text),
                       .body_lease = std::move(body.lease),
                       .caller = turn_.caller},
                      inference_, *this);
  }

  // A preflight carries no API key.
  void AnswerPreflight() {
    QueueHeader(204, absl::StrCat("Access-Control-Allow-Methods: GET, HEAD, POST\r\n"
                                  "Access-Control-Allow-Headers: ",
                                  *turn_.preflight,
                                  "\r\n"
                                  "Access-Control-Allow-Private-Network: true\r\n"
                                  "Access-Control-Max-Age: 600\r\n"));
    turn_.reply_queued = true;
    Flush();
  }

  // Nothing may be written for a long time, so a hang-up shows only to a reader.
  void WatchForHangUp() {
    socket_.async_wait(tcp::socket::wait_read, Then(&Connection::OnReadable));
  }

  void OnReadable(error_code error) {
    if (error == asio::error::operation_aborted || !answering_) return;
    if (!error) input_.commit(stream_.read_some(input_.prepare(kReadBytes), error));
    if (error && error != asio::error::would_block) {
      // A client may close its sending half and still read a reply that is ready.
      if (error != asio::error::eof || !turn_.reply_queued) Close();
      return;
    }
    if (input_lease_.bytes() == 0) input_lease_ = MemoryLease(turn_.caller.memory);
    if (input_.size() > kMaxPipelinedBytes ||
        (input_.size() > kReadBytes && !input_lease_.Resize(input_.capacity(), "").ok())) {
      turn_.keep_alive = false;
      input_.clear();
      input_.shrink_to_fit();
    }
    WatchForHangUp();
  }

  // `body` takes the place of the reply's own.
  void QueueReply(const HttpReply& reply, absl::Cord body) {
    std::string fields = absl::StrCat("Content-Type: ", reply.content_type,
                                      "\r\nContent-Length: ", body.size(), "\r\n");
    if (!reply.allow.empty()) absl::StrAppend(&fields, "Allow: ", reply.allow, "\r\n");
    if (reply.status == 401) fields += "WWW-Authenticate: Bearer\r\n";
    if (reply.status == 429) fields += "Retry-After: 1\r\n";
    QueueHeader(reply.status, fields);
    if (!turn_.head_only) queued_.Append(std::move(body));
    turn_.reply_queued = true;
    Flush();
  }

  void QueueHeader(int status, std::string_view fields) {
    const std::string_view reason = http::obsolete_reason(http::int_to_status(status));
    std::string header = absl::StrCat("HTTP/1.1 ", status, " ", reason, "\r\n", fields);
    const std::string& id = turn_.caller.request_id;
    if (!id.empty()) absl::StrAppend(&header, "X-Request-Id: ", id, "\r\n");
    if (!turn_.origin.empty()) {
      absl::StrAppend(&header, "Access-Control-Allow-Origin: ", turn_.origin,
                      "\r\nAccess-Control-Expose-Headers: Retry-After, X-Request-Id\r\n"
                      "Vary: Origin\r\n");
    }
    absl::StrAppend(&header, "Connection: ", turn_.keep_alive ? "keep-alive" : "close", "\r\n\r\n");
    queued_.Append(header);
  }

  void Flush() {
    mailbox_->set_backlog(queued_.size() + sending_.size() - sent_);
    if (!sending_.empty()) return;
    if (!queued_.empty()) {
      absl::CopyCordToString(queued_.Subcord(0, kWriteBytes), &sending_);
      queued_.RemovePrefix(sending_.size());
      Write();
    } else if (turn_.reply_queued) {
      // Not directly: the caller may be the pending reply, which this destroys.
      asio::post(socket_.get_executor(), Then(&Connection::EndTurn));
    }
  }

  void Write() {
    RestartTimer();
    stream_.async_write_some(asio::buffer(sending_) + sent_, Then(&Connection::OnWritten));
  }

  void OnWritten(error_code error, size_t bytes) {
    if (error) return Close();
    sent_ += bytes;
    if (sent_ < sending_.size()) {
      Write();
    } else {
      std::string().swap(sending_);
      sent_ = 0;
      if (answering_) StopTimer();
    }
    Flush();
  }

  void EndTurn() {
    pending_.reset();
    turn_.caller = {};
    answering_ = false;
    error_code error;
    if (socket_.cancel(error)) return Close();
    if (turn_.keep_alive) return ReadHeader();
    stream_.EndSending();
    RestartTimer();
    Drain({}, 0);
  }

  // Closing a socket with unread input resets it, and the client would lose the reply.
  void Drain(error_code error, size_t /*bytes*/) {
    if (error) return Close();
    input_.clear();
    stream_.async_read_some(input_.prepare(kReadBytes), Then(&Connection::Drain));
  }

  HttpSocket stream_;
  tcp::socket& socket_ = stream_.tcp();
  asio::steady_timer timer_;
  const std::shared_ptr<StrandMailbox> mailbox_;
  Inference& inference_;
  const HttpLimits& limits_;
  std::chrono::milliseconds idle_time_ = limits_.idle_time;
  const OnClosed on_closed_;
  bool turned_away_ = false;

  // Bounded, because the parser buffers a chunk's header without a limit of its own.
  boost::beast::flat_buffer input_{limits_.header_bytes + kMaxPipelinedBytes + kReadBytes};
  MemoryLease input_lease_;  // While it holds much of later requests.
  std::optional<http::request_parser<RequestBody>> parser_;
  Turn turn_;
  bool answering_ = false;  // From a whole request until the last byte of its reply is sent.
  std::shared_ptr<PendingReply> pending_;

  std::string sending_;  // Not empty while a write is under way.
  size_t sent_ = 0;      // Of sending_.
  absl::Cord queued_;    // Goes out after sending_.
};

}  // namespace

std::shared_ptr<HttpConnection> HttpConnection::Create(tcp::socket socket, const TlsIdentity* tls,
                                                       Inference& inference,
                                                       const HttpLimits& limits,
                                                       OnClosed on_closed) {
  return std::make_shared<Connection>(std::move(socket), tls, inference, limits,
                                      std::move(on_closed));
}

}  // namespace tandem
