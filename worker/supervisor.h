#pragma once

#include <functional>
#include <thread>

#include "proto/runtime/mutex.h"
#include "worker/ranks/rank_group.h"

namespace tandem {

// Ends the process when its group fails, from a thread of its own, since the others may be stuck in
// a pass. Thread-safe.
class Supervisor {
 public:
  // `group` must outlive this.
  explicit Supervisor(RankGroup& group);
  // Stops the group. If the group has failed instead, this does not return.
  ~Supervisor();

  RankGroup& group() { return group_; }

  // Sets what is done before the process ends. Once this returns, the earlier action will not run.
  void BeforeExit(std::function<void()> action) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  void ExitOnFailure() ABSL_LOCKS_EXCLUDED(mutex_);

  RankGroup& group_;
  Mutex mutex_;
  std::function<void()> before_exit_ ABSL_GUARDED_BY(mutex_);
  std::jthread thread_;
};

}  // namespace tandem
