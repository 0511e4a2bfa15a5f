#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "tandem/v1/worker.pb.h"

namespace tandem {

// A router's connection to one replica. It carries one session at a time. Thread-safe.
class ReplicaLink {
 public:
  // Called one at a time, with no lock of the link held, and never from within one of its methods.
  struct Handlers {
    // It may move the response's contents away.
    std::function<void(v1::SessionResponse&)> on_response;
    // The session has ended, and the replica has forgotten its sequences.
    std::function<void(const absl::Status&)> on_lost;
  };

  // Ends the session, and waits until no handler runs.
  virtual ~ReplicaLink() = default;

  // Starts a session unless there is one. The session waits for the replica to listen.
  virtual void Connect() = 0;
  // Ends the session. The next one gets a new connection, since this one may be dead.
  virtual void Reset() = 0;
  // Never blocks. An order that is sent without a session is lost.
  virtual void Send(v1::Order order) = 0;
};

// Makes an unconnected link to the replica at HOST:PORT.
using LinkFactory =
    std::function<std::unique_ptr<ReplicaLink>(const std::string&, ReplicaLink::Handlers)>;

}  // namespace tandem
