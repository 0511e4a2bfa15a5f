#pragma once

// std::mutex with the annotations that let clang check which members it guards, and which functions
// need it. absl::Mutex has them too, but ThreadSanitizer cannot see into the prebuilt Abseil.

#include <condition_variable>
#include <mutex>

#include "absl/base/thread_annotations.h"

namespace tandem {

// For a wait with a time limit, give it to a std::condition_variable_any.
class ABSL_LOCKABLE Mutex {
 public:
  void lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() { mutex_.lock(); }
  void unlock() ABSL_UNLOCK_FUNCTION() { mutex_.unlock(); }
  // For a callback that is only ever called under the lock, which clang cannot follow.
  void AssumeHeld() const ABSL_ASSERT_EXCLUSIVE_LOCK() {}
  // Releases the lock until `changed` is notified, or wakes by chance, so call it in a loop. It
  // saves the second lock that a std::condition_variable_any takes for each wait and each
  // notification.
  void Wait(std::condition_variable& changed) ABSL_EXCLUSIVE_LOCKS_REQUIRED(this) {
    std::unique_lock held(mutex_, std::adopt_lock);
    changed.wait(held);
    held.release();
  }

 private:
  std::mutex mutex_;
};

class ABSL_SCOPED_LOCKABLE MutexLock {
 public:
  explicit MutexLock(Mutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : mutex_(mutex) {
    mutex.lock();
  }
  MutexLock(const MutexLock&) = delete;
  MutexLock& operator=(const MutexLock&) = delete;
  ~MutexLock() ABSL_UNLOCK_FUNCTION() { mutex_.unlock(); }

 private:
  Mutex& mutex_;
};

}  // namespace tandem
