#pragma once

#include <chrono>
#include <condition_variable>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "proto/runtime/mutex.h"

namespace tandem {

// Starts the writes of streamed replies on a thread of its own. A write costs several times what
// committing its token does, so the thread that commits must not wait for it. And when writes fall
// behind, the pieces of each reply gather and share a packet. Thread-safe.
class WriteStarter {
 public:
  class Writer {
   public:
    virtual ~Writer() = default;
    virtual void StartWriting() = 0;
  };

  void Post(std::shared_ptr<Writer> writer) {
    const MutexLock lock(mutex_);
    writers_.push_back(std::move(writer));
    if (writers_.size() == 1) posted_.notify_one();
  }

 private:
  // The pause after each batch. Without it, this thread would be woken for every token.
  static constexpr std::chrono::microseconds kPause{200};

  void Run(const std::stop_token& stop) {
    const auto has_work = [&] {
      mutex_.AssumeHeld();
      return !writers_.empty();
    };
    std::vector<std::shared_ptr<Writer>> batch;
    while (true) {
      {
        const MutexLock lock(mutex_);
        if (!posted_.wait(mutex_, stop, has_work)) return;
        batch.swap(writers_);
      }
      for (const std::shared_ptr<Writer>& writer : batch) writer->StartWriting();
      std::this_thread::sleep_for(kPause);
      batch.clear();
    }
  }

  Mutex mutex_;
  std::condition_variable_any posted_;
  std::vector<std::shared_ptr<Writer>> writers_ ABSL_GUARDED_BY(mutex_);
  std::jthread thread_{[this](const std::stop_token& stop) { Run(stop); }};
};

}  // namespace tandem
