#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "absl/functional/any_invocable.h"
#include "absl/strings/cord.h"
#include "router/request/inference.h"
#include "router/request/memory_budget.h"

namespace tandem {

struct HttpRequest {
  std::string method;  // HEAD arrives as GET.
  std::string path;    // Percent-decoded, and without the query.
  std::string body;
  MemoryLease body_lease;  // Counts the body against the memory budget.
  Caller caller;
  std::string query;  // What follows the question mark, as it was sent.
};

struct HttpField {
  std::string_view name;
  std::string_view value;
};

struct HttpReply {
  int status = 200;
  std::string body;
  std::string_view allow;  // With status 405: the methods that the path takes. A literal.
  std::string_view content_type = "application/json";  // A literal.
  std::span<const HttpField> fields;                   // More for the header. Constants.
};

// A server-sent event. Neither part has a line break.
struct ServerEvent {
  std::string name;  // Empty for none.
  absl::Cord data;
};

// How other threads reach a connection. Thread-safe, never blocks, and may outlive the server.
class Mailbox {
 public:
  virtual ~Mailbox() = default;

  // Runs `task` on the connection's strand, or drops it if the connection is closed.
  virtual void Post(absl::AnyInvocable<void()> task) = 0;
  // Bytes that wait for the client to read.
  virtual size_t backlog() const = 0;
};

// Sends the answer to one request: either one reply, or any number of SendEvent and then EndEvents.
// Call these only while handling the request, or from a task of its mailbox.
class Exchange {
 public:
  virtual ~Exchange() = default;

  virtual void Reply(const HttpReply& reply) = 0;
  virtual void ReplyWithJson(absl::Cord json) = 0;  // With status 200.
  virtual void SendEvent(ServerEvent event) = 0;    // The first commits to status 200.
  virtual void EndEvents() = 0;
  virtual std::shared_ptr<Mailbox> mailbox() const = 0;
};

// The work behind a reply. Its connection owns it, and destroying it stops the work.
class PendingReply {
 public:
  virtual ~PendingReply() = default;

  // Called at intervals until the reply is whole, as a task of its mailbox would be.
  virtual void OnTick() {}
};

}  // namespace tandem
