#include "router/api/http/http_connection.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/chunk_encode.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/write.hpp>
#include <boost/url/pct_string_view.hpp>
#include <optional>
#include <sstream>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "proto/runtime/mutex.h"
#include "router/api/http/http_socket.h"
#include "router/api/http/request_body.h"
#include "router/api/http/status_code.h"

namespace tandem {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using boost::system::error_code;

constexpr size_t kReadBytes = size_t{16} << 10;
constexpr size_t kWriteBytes = size_t{64} << 10;
// How many bytes of pipelined requests are kept while one is being answered.
constexpr size_t kMaxPipelinedBytes = size_t{1} << 20;
constexpr auto kRefusalTime = std::chrono::milliseconds(2000);

// Whether a proxy has passed the request on. A web page can forge a proxy's fields. On a POST, the
// check of its Origin catches that. A GET over plain HTTP has no Origin, but it shows a browser by
// having Accept-Language and no Sec-Fetch-*.
bool IsForwarded(const http::request_header<>& header) {
  constexpr std::array kProxyFields = {"Forwarded",        "Via",       "X-Forwarded-For",
                                       "X-Forwarded-Host", "X-Real-IP", "X-Forwarded-Proto"};
  const auto has = [&](const char* name) { return header.contains(name); };
  const bool may_be_forged =
      header.method() != http::verb::post && has("Accept-Language") && !has("Sec-Fetch-Mode");
  return !may_be_forged && std::ranges::any_of(kProxyFields, has);
}

std::string QueryOf(std::string_view target) {
  const size_t mark = target.find('?');
  return mark == target.npos ? "" : std::string(target.substr(mark + 1));
}

// The target without its query, and with %XX decoded. A path with a stray % is left as it is.
std::string PathOf(std::string_view target) {
  const std::string_view path = target.substr(0, target.find('?'));
  const auto encoded = boost::urls::make_pct_string_view(path);
  return encoded ? encoded->decode() : std::string(path);
}

http::response_header<> HeaderWithStatus(int status) {
  http::response_header<> header;
  header.result(status);
  return header;
}

class StrandMailbox final : public Mailbox {
 public:
  explicit StrandMailbox(asio::any_io_executor strand) : strand_(std::move(strand)) {}

  void Post(absl::AnyInvocable<void()> task) override {
    const MutexLock lock(mutex_);
    if (strand_) asio::post(*strand_, std::move(task));
  }
  size_t backlog() const override { return backlog_; }

  void set_backlog(size_t bytes) { backlog_ = bytes; }
  void Close() {
    const MutexLock lock(mutex_);
    strand_.reset();
  }

 private:
  Mutex mutex_;
  std::optional<asio::any_io_executor> strand_ ABSL_GUARDED_BY(mutex_);  // Nothing once closed.
  std::atomic<size_t> backlog_ = 0;
};

class Connection final : public HttpConnection, public std::enable_shared_from_this<Connection> {
 public:
  Connection(tcp::socket socket, const TlsIdentity* tls, HttpApi& api, const HttpLimits& limits,
             OnClosed on_closed)
      : stream_(std::move(socket), tls),
        timer_(socket_.get_executor()),
        tick_timer_(socket_.get_executor()),
        mailbox_(std::make_shared<StrandMailbox>(socket_.get_executor())),
        api_(api),
        limits_(limits),
        on_closed_(std::move(on_closed)) {}

  void Start() override {
    error_code error;
    if (socket_.non_blocking(true, error) || socket_.set_option(tcp::no_delay(true), error)) {
      return Close();
    }
    ReadHeader();
  }

  void RefuseAsBusy() override {
    idle_time_ = std::min(idle_time_, kRefusalTime);
    refuses_as_busy_ = true;
    Start();
  }

  void Close() override {
    if (!socket_.is_open()) return;
    pending_.reset();
    current_.caller = {};
    mailbox_->Close();
    StopTimer();
    tick_timer_.cancel();
    error_code ignored;
    std::ignore = socket_.close(ignored);
    on_closed_(this);
  }

  void Reply(const HttpReply& reply) override { QueueReply(reply, absl::Cord(reply.body)); }
  void ReplyWithJson(absl::Cord json) override { QueueReply({}, std::move(json)); }

  void SendEvent(ServerEvent event) override {
    if (!std::exchange(current_.streaming, true)) QueueEventStreamHeader();
    const std::string before =
        event.name.empty() ? "data: " : absl::StrCat("event: ", event.name, "\ndata: ");
    constexpr std::string_view kAfter = "\n\n";
    const size_t size = before.size() + event.data.size() + kAfter.size();
    if (current_.chunked) QueueBuffers(http::chunk_header(size));
    queued_.Append(before);
    queued_.Append(std::move(event.data));
    queued_.Append(kAfter);
    if (current_.chunked) QueueBuffers(http::chunk_crlf());
    Flush();
  }

  void EndEvents() override {
    if (current_.chunked) QueueBuffers(http::make_chunk_last());
    current_.reply_queued = true;
    Flush();
  }

  std::shared_ptr<Mailbox> mailbox() const override { return mailbox_; }

 private:
  // The state of one request and its reply.
  struct RequestState {
    bool keep_alive = false;
    bool chunked = false;  // HTTP/1.0 has no chunks: closing the socket ends a stream.
    bool head_only = false;
    bool streaming = false;
    bool reply_queued = false;  // All of it, to its last byte.
    std::string path;
    Caller caller;
    // The caller's ticket, held weakly while the body arrives, so that a drain does not wait for
    // it.
    std::weak_ptr<const void> ticket;
    std::string origin;  // The Origin of a web page that may read the reply, if one sent it.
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

  void AwaitTick() {
    tick_timer_.expires_after(limits_.tick_time);
    tick_timer_.async_wait(Then(&Connection::OnTick));
  }
  void OnTick(error_code error) {
    if (error || !pending_ || current_.reply_queued) return;
    AwaitTick();
    pending_->OnTick();
  }

  void ReadHeader() {
    current_ = {};
    if (input_.size() == 0 && input_.capacity() > kReadBytes) input_.shrink_to_fit();
    if (input_.size() == 0) input_lease_.Release();
    parser_.emplace();
    parser_->header_limit(limits_.header_bytes);
    parser_->body_limit(limits_.body_bytes);
    RestartTimer();
    http::async_read_header(stream_, input_, *parser_, Then(&Connection::OnHeader));
  }

  void OnHeader(error_code error, size_t bytes) {
    current_.path = PathOf(parser_->get().target());
    if (!error && refuses_as_busy_) {
      return Refuse(503, absl::StrCat("the server has ", limits_.connections,
                                      " connections open (see --max-connections)"));
    }
    if (!error && !parser_->is_done() && parser_->get().version() >= 11 &&
        boost::beast::iequals(parser_->get()[http::field::expect], "100-continue")) {
      QueueAsText(HeaderWithStatus(100));
      Flush();
    }
    if (!error) Identify();
    OnRead(error, bytes);
  }

  // Finds the caller and checks the origin before the body is read, so that the body of a refused
  // request is not kept.
  void Identify() {
    http::request<RequestBody>& request = parser_->get();
    current_.caller = api_.Identify(request[http::field::authorization], request["X-Request-Id"]);
    // Anthropic's clients send their key in a field of its own, perhaps beside another token.
    if (const std::string_view key = request["X-Api-Key"];
        !key.empty() && !current_.caller.access.ok()) {
      current_.caller = api_.Identify(absl::StrCat("Bearer ", key), request["X-Request-Id"]);
    }
    current_.ticket = std::exchange(current_.caller.ticket, nullptr);
    const RequestSource source = {.origin = request[http::field::origin],
                                  .host = request[http::field::host],
                                  .fetch_site = request["Sec-Fetch-Site"],
                                  .is_forwarded = IsForwarded(request)};
    RequestBody::value_type& body = request.body();
    body.refusal = limits_.origins.Check(source);
    if (body.refusal.ok()) current_.origin = source.origin;
    if (request.method() == http::verb::options &&
        request.contains("Access-Control-Request-Method")) {
      current_.preflight = std::string(request["Access-Control-Request-Headers"]);
    }
    body.is_wanted = current_.caller.access.ok();
    body.lease = MemoryLease(current_.caller.memory);
  }

  void OnRead(error_code error, size_t /*bytes*/) {
    if (error) return RefuseUnreadable(error);
    if (parser_->is_done()) return Dispatch();
    RestartTimer();
    input_.reserve(kReadBytes);  // Beast reads no more at a time than the buffer has room for.
    http::async_read_some(stream_, input_, *parser_, Then(&Connection::OnRead));
  }

  void Refuse(int status, std::string_view message) {
    Reply(api_.Refusal(current_.path, status, message));
  }

  void RefuseUnreadable(error_code error) {
    if (error == http::error::body_limit) {
      Refuse(413, absl::StrCat("the body is over ", limits_.body_bytes, " bytes"));
    } else if (error == http::error::header_limit || error == http::error::buffer_overflow) {
      Refuse(431, absl::StrCat("the header is over ", limits_.header_bytes, " bytes"));
    } else if (error != http::error::end_of_stream &&
               error.category() == http::make_error_code(http::error::bad_method).category()) {
      Refuse(400, absl::StrCat("the request is not valid HTTP/1.1: ", error.message()));
    } else {
      Close();
    }
  }

  void Dispatch() {
    StopTimer();
    http::request<RequestBody> request = parser_->release();
    current_.keep_alive = request.keep_alive();
    current_.chunked = request.version() >= 11;
    current_.head_only = request.method() == http::verb::head;
    current_.caller.ticket = current_.ticket.lock();
    answering_ = true;
    WatchForHangUp();
    RequestBody::value_type& body = request.body();
    if (!body.refusal.ok()) return Refuse(HttpStatusOf(body.refusal), body.refusal.message());
    if (current_.preflight) return AnswerPreflight();
    pending_ =
        api_.Handle({.method = current_.head_only ? "GET" : std::string(request.method_string()),
                     .path = current_.path,
                     .body = std::move(body.text),
                     .body_lease = std::move(body.lease),
                     .caller = current_.caller,
                     .query = QueryOf(request.target())},
                    *this);
    if (pending_) AwaitTick();
  }

  // A preflight carries no API key, so it is answered without one.
  void AnswerPreflight() {
    http::response_header<> header = HeaderWithStatus(204);
    header.set("Access-Control-Allow-Methods", "GET, HEAD, POST");
    header.set("Access-Control-Allow-Headers", *current_.preflight);
    header.set("Access-Control-Allow-Private-Network", "true");
    header.set("Access-Control-Max-Age", "600");
    QueueHeader(header);
    current_.reply_queued = true;
    Flush();
  }

  // A reply may write nothing for a long time, so only reading notices that the client has gone.
  void WatchForHangUp() {
    socket_.async_wait(tcp::socket::wait_read, Then(&Connection::OnReadable));
  }

  void OnReadable(error_code error) {
    if (error == asio::error::operation_aborted || !answering_) return;
    if (!error) input_.commit(stream_.read_some(input_.prepare(kReadBytes), error));
    if (error && error != asio::error::would_block) {
      // A client may close its sending half and still read a reply that is ready.
      if (error != asio::error::eof || !current_.reply_queued) Close();
      return;
    }
    if (input_lease_.bytes() == 0) input_lease_ = MemoryLease(current_.caller.memory);
    // Later requests that are too many to keep are dropped, and this reply is then the last.
    if (input_.size() > kMaxPipelinedBytes ||
        (input_.size() > kReadBytes && !input_lease_.Resize(input_.capacity(), "").ok())) {
      current_.keep_alive = false;
      input_.clear();
      input_.shrink_to_fit();
    }
    WatchForHangUp();
  }

  // `body` takes the place of the reply's own.
  void QueueReply(const HttpReply& reply, absl::Cord body) {
    http::response_header<> header = HeaderWithStatus(reply.status);
    header.set(http::field::content_type, reply.content_type);
    header.set(http::field::content_length, std::to_string(body.size()));
    if (!reply.allow.empty()) header.set(http::field::allow, reply.allow);
    for (const HttpField& field : reply.fields) header.set(field.name, field.value);
    if (reply.status == 401) header.set(http::field::www_authenticate, "Bearer");
    if (reply.status == 429) header.set(http::field::retry_after, "1");
    QueueHeader(header);
    if (!current_.head_only) queued_.Append(std::move(body));
    current_.reply_queued = true;
    Flush();
  }

  void QueueEventStreamHeader() {
    current_.keep_alive &= current_.chunked;
    http::response_header<> header = HeaderWithStatus(200);
    header.set(http::field::content_type, "text/event-stream");
    header.set(http::field::cache_control, "no-cache");
    header.set("X-Accel-Buffering", "no");
    if (current_.chunked) header.set(http::field::transfer_encoding, "chunked");
    QueueHeader(header);
  }

  // Adds the fields that every reply has.
  void QueueHeader(http::response_header<>& header) {
    const std::string& id = current_.caller.request_id;
    if (!id.empty()) header.set("X-Request-Id", id);
    if (!current_.origin.empty()) {
      header.set("Access-Control-Allow-Origin", current_.origin);
      header.set("Access-Control-Expose-Headers", "Retry-After, X-Request-Id");
      header.set(http::field::vary, "Origin");
    }
    header.set(http::field::connection, current_.keep_alive ? "keep-alive" : "close");
    QueueAsText(header);
  }

  void QueueAsText(const http::response_header<>& header) {
    std::ostringstream text;
    text << header;
    queued_.Append(text.view());
  }

  template <class Buffers>
  void QueueBuffers(const Buffers& buffers) {
    for (const asio::const_buffer buffer : buffers) {
      queued_.Append(std::string_view(static_cast<const char*>(buffer.data()), buffer.size()));
    }
  }

  // Starts to write what is queued, unless a write is under way.
  void Flush() {
    mailbox_->set_backlog(queued_.size() + sending_.size() - sent_);
    if (!sending_.empty()) return;
    if (!queued_.empty()) {
      absl::CopyCordToString(queued_.Subcord(0, kWriteBytes), &sending_);
      queued_.RemovePrefix(sending_.size());
      Write();
    } else if (current_.reply_queued) {
      // Not directly: the caller may be the pending reply, which this destroys.
      asio::post(socket_.get_executor(), Then(&Connection::EndRequest));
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

  void EndRequest() {
    tick_timer_.cancel();
    pending_.reset();
    current_.caller = {};
    answering_ = false;
    error_code error;
    if (socket_.cancel(error)) return Close();
    if (current_.keep_alive) return ReadHeader();
    stream_.EndSending();
    RestartTimer();
    DiscardInput({}, 0);
  }

  // Closing a socket with unread input resets it, and the client would lose the reply.
  void DiscardInput(error_code error, size_t /*bytes*/) {
    if (error) return Close();
    input_.clear();
    stream_.async_read_some(input_.prepare(kReadBytes), Then(&Connection::DiscardInput));
  }

  HttpSocket stream_;
  tcp::socket& socket_ = stream_.tcp();
  asio::steady_timer timer_;
  asio::steady_timer tick_timer_;
  const std::shared_ptr<StrandMailbox> mailbox_;
  HttpApi& api_;
  const HttpLimits& limits_;
  std::chrono::milliseconds idle_time_ = limits_.idle_time;
  const OnClosed on_closed_;
  bool refuses_as_busy_ = false;

  // Bounded, because the parser buffers a chunk's header without a limit of its own.
  boost::beast::flat_buffer input_{limits_.header_bytes + kMaxPipelinedBytes + kReadBytes};
  MemoryLease input_lease_;  // Counts input_ while it holds many bytes of pipelined requests.
  std::optional<http::request_parser<RequestBody>> parser_;
  RequestState current_;
  bool answering_ = false;  // From a whole request until the last byte of its reply is sent.
  std::shared_ptr<PendingReply> pending_;

  std::string sending_;  // Not empty while a write is under way.
  size_t sent_ = 0;      // How much of sending_ has been written.
  absl::Cord queued_;    // Goes out after sending_.
};

}  // namespace

std::shared_ptr<HttpConnection> HttpConnection::Create(tcp::socket socket, const TlsIdentity* tls,
                                                       HttpApi& api, const HttpLimits& limits,
                                                       OnClosed on_closed) {
  return std::make_shared<Connection>(std::move(socket), tls, api, limits, std::move(on_closed));
}

}  // namespace tandem
