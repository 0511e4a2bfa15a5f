#pragma once

#include <deque>
#include <vector>

#include "engine/engine.h"
#include "worker/scheduler/pass_plan.h"
#include "worker/scheduler/prefix_cache.h"

namespace tandem {

// The passes that the engine has started and not finished. Their tasks must outlive them.
class PassQueue {
 public:
  // Both must outlive it.
  PassQueue(Engine& engine, PrefixCache& prefixes) : engine_(engine), prefixes_(prefixes) {}

  int size() const { return static_cast<int>(passes_.size()); }
  bool empty() const { return passes_.empty(); }

  // Gives the planned rows to the engine. The blocks of prompts enter the prefix cache at once, for
  // the requests that are admitted next. If the engine refuses, the tasks fail and nothing is
  // queued.
  void Start(PassPlan plan, PassFacts facts);
  // Gives each task of the oldest pass the place where its logits will be. That ends the life of
  // earlier logits which are not parked.
  PassFacts Finish();

 private:
  struct InFlight {
    PassPlan plan;
    PassFacts facts;
    std::vector<int> starts;  // Each chunk's first position.
  };

  Engine& engine_;
  PrefixCache& prefixes_;
  std::deque<InFlight> passes_;  // Oldest first.
};

}  // namespace tandem
