#pragma once

#include <condition_variable>
#include <cstdint>
#include <utility>
#include <vector>

#include "proto/runtime/mutex.h"
#include "tandem/v1/worker.pb.h"
#include "worker/scheduler/clock.h"

namespace tandem {

// One router's connection.
using SessionId = uint64_t;

// Carries orders from the network's threads to the scheduler's. Thread-safe.
class Inbox {
 public:
  // kWake is of no session. It only makes an idle scheduler take a step.
  enum class Kind { kOpened, kRequest, kClosed, kWake };

  struct Message {
    SessionId session;
    Kind kind;
    v1::SessionRequest request;  // For kRequest.
  };

  void Post(Message message) {
    const MutexLock lock(mutex_);
    messages_.push_back(std::move(message));
    changed_.notify_one();
  }

  std::vector<Message> TakeAll() {
    const MutexLock lock(mutex_);
    return std::exchange(messages_, {});
  }

  // Waits at most `limit` for a message, or for the inbox to be closed.
  void Await(Seconds limit) {
    const MutexLock lock(mutex_);
    if (!closed_ && messages_.empty()) changed_.wait_for(mutex_, limit);
  }

  void Close() {
    const MutexLock lock(mutex_);
    closed_ = true;
    changed_.notify_one();
  }

  bool closed() const {
    const MutexLock lock(mutex_);
    return closed_;
  }

 private:
  mutable Mutex mutex_;
  std::condition_variable_any changed_;
  std::vector<Message> messages_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace tandem
