#pragma once

#include <cstdint>

#include "engine/cache/cache_manager.h"
#include "worker/scheduler/prefix_cache.h"
#include "worker/scheduler/task_table.h"

namespace tandem {

// Decides which tasks hold cache. When it runs out, unused blocks of the prefix cache go first,
// then sequences whose clients do not read, and then the youngest of the API key that holds most.
class CacheAdmission {
 public:
  // All must outlive it.
  CacheAdmission(CacheManager& cache, PrefixCache& prefixes, TaskTable& tasks)
      : cache_(cache), prefixes_(prefixes), tasks_(tasks) {}

  uint64_t preemptions() const { return preemptions_; }

  // Starts a step: finds room for the rows that running tasks want, or preempts.
  void ReserveForRunning(TimePoint now);
  // Starts a waiting task from the prefix cache, with room for all of its tokens. Returns false,
  // and leaves it waiting, if there is none.
  bool Admit(Task& task, TimePoint now);
  // Leaves a task's blocks to the prefix cache, and frees the rest of its state.
  void Release(Task& task);

 private:
  absl::Status StartState(Task& task);
  // Preempts a sequence that is stalled, or whose key holds far more. False if there is none.
  bool PreemptFor(const Task& waiter, int64_t Holding::* measure, TimePoint now);
  Task* YoungestStalled(TimePoint now) const;
  void Preempt(Task& task);

  CacheManager& cache_;
  PrefixCache& prefixes_;
  TaskTable& tasks_;
  uint64_t preemptions_ = 0;
};

}  // namespace tandem
