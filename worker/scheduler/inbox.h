#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "tandem/v1/worker.pb.h"

namespace tandem {

// One router's stream.
using SessionId = uint64_t;

// Carries orders from the network's threads to the scheduler's. Thread-safe.
class Inbox {
 public:
  struct Letter {
    SessionId session;
    std::optional<v1::SessionRequest> request;  // Unset when the session has ended.
  };

  void Post(Letter letter) {
    const std::lock_guard lock(mutex_);
    letters_.push_back(std::move(letter));
    changed_.notify_one();
  }

  std::vector<Letter> TakeAll() {
    const std::lock_guard lock(mutex_);
    return std::exchange(letters_, {});
  }

  // Waits until there is a letter or the inbox is closed, but not for long: time alone changes
  // which sequences may be preempted.
  void Await() {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, std::chrono::milliseconds(500),
                      [&] { return closed_ || !letters_.empty(); });
  }

  void Close() {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    changed_.notify_one();
  }

  bool closed() const {
    const std::lock_guard lock(mutex_);
    return closed_;
  }

 private:
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Letter> letters_;
  bool closed_ = false;
};

}  // namespace tandem
