#pragma once

#include <cstdint>
#include <map>

#include "worker/scheduler/inbox.h"

namespace tandem {

// A scheduler's figures at the end of its last step.
struct SchedulerLoad {
  struct Count {
    int sequences = 0;
    int waiting = 0;  // Of those.
  };

  int running = 0;
  int waiting = 0;
  std::map<SessionId, Count> by_session;
  // When nothing runs, the second and the third add up to the first.
  int cache_tokens = 0;
  int free_tokens = 0;
  int prefix_tokens = 0;
  int held_tokens = 0;  // By running sequences.
  // Since the start.
  uint64_t steps = 0;
  uint64_t passes = 0;
  uint64_t preemptions = 0;
};

}  // namespace tandem
