#pragma once

#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace tandem {

// Starts streams' writes on a thread of its own. A write costs several times what committing its
// token does, so it must not run under the router's lock; and when writes fall behind, each
// stream's pieces gather and share a packet. Thread-safe.
class WriteStarter {
 public:
  class Stream {
   public:
    virtual ~Stream() = default;
    virtual void StartWriting() = 0;
  };

  void Post(std::shared_ptr<Stream> stream) {
    const std::lock_guard lock(mutex_);
    streams_.push_back(std::move(stream));
    if (streams_.size() == 1) posted_.notify_one();
  }

 private:
  // Without it, this thread and the one that posts would take turns for every token.
  static constexpr std::chrono::microseconds kPause{200};

  void Run(const std::stop_token& stop) {
    for (std::vector<std::shared_ptr<Stream>> batch;; batch.clear()) {
      {
        std::unique_lock lock(mutex_);
        if (!posted_.wait(lock, stop, [&] { return !streams_.empty(); })) return;
        batch.swap(streams_);
      }
      for (const std::shared_ptr<Stream>& stream : batch) stream->StartWriting();
      std::this_thread::sleep_for(kPause);
    }
  }

  std::mutex mutex_;
  std::condition_variable_any posted_;
  std::vector<std::shared_ptr<Stream>> streams_;
  std::jthread thread_{[this](const std::stop_token& stop) { Run(stop); }};
};

}  // namespace tandem
