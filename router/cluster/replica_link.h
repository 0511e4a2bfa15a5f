#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <string>

#include "absl/status/status.h"
#include "proto/runtime/tls.h"
#include "tandem/v1/worker.pb.h"

namespace grpc {
class Channel;
}

namespace tandem {

struct LinkOptions {
  std::shared_ptr<const TlsIdentity> tls;
};

// A router's stream to one replica. Thread-safe.
class ReplicaLink {
 public:
  // Called one at a time on gRPC's threads, with no lock of the link held.
  struct Handlers {
    std::function<void(v1::SessionResponse&)> on_response;
    // The stream has ended, and its sequences with it.
    std::function<void(const absl::Status&)> on_lost;
  };

  ReplicaLink(std::string address, LinkOptions options, Handlers handlers);
  // Ends the stream, and waits until no handler runs.
  ~ReplicaLink();

  // Starts a stream unless there is one. It waits for the replica to listen.
  void Connect();
  // Ends the stream, and gives up its connection, which may lead nowhere.
  void Reset();
  // Orders given while a message is on its way travel together in the next. Without a stream they
  // are lost, as on_lost tells.
  void Send(v1::Order order);

 private:
  class Stream;

  const std::string address_;
  const LinkOptions options_;
  const Handlers handlers_;
  std::mutex mutex_;
  std::condition_variable stream_ended_;
  std::shared_ptr<grpc::Channel> channel_;
  Stream* stream_ = nullptr;  // Deletes itself.
};

}  // namespace tandem
