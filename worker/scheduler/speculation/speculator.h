#pragma once

#include <array>
#include <span>
#include <vector>

#include "engine/engine.h"
#include "worker/scheduler/pass_plan.h"
#include "worker/scheduler/prefix_cache.h"
#include "worker/scheduler/speculation/pass_costs.h"

namespace tandem {

// Decides which draft tokens a pass verifies: the routers', or those of the engine's own drafter.
class Speculator {
 public:
  // All must outlive it.
  Speculator(Engine& engine, PrefixCache& prefixes, const SchedulerClock& clock)
      : engine_(engine), prefixes_(prefixes), clock_(clock) {}

  const PassCosts& costs() const { return costs_; }

  // Whether AddDrafts is likely to have a draft for a task whose next token is being drawn. The
  // host must then wait for that token.
  bool WouldDraftAfterDraws(std::span<Task* const> tasks) const;
  // Whether the engine's drafter is worth leaving all but one pipeline stage idle for.
  bool WantsDrafter(std::span<Task* const> running) const;
  // Adds drafts to the plan's decoding rows, and returns the facts of the pass that concern them.
  // It runs the engine's drafter only if it `may_draft`.
  PassFacts AddDrafts(PassPlan& plan, std::span<Task* const> running, bool may_draft);
  // `time` is that of the pass and of its logits.
  void Observe(const PassFacts& pass, Seconds time);

 private:
  // A decoding row that a draft could follow.
  struct Round {
    Chunk* chunk;
    int most;  // Tokens.
  };

  std::vector<Round> Rounds(PassPlan& plan) const;
  // Returns the time that it took.
  Seconds RunDrafter(std::span<const Round> rounds, int load);
  // Returns the tokens that it added.
  int Attach(const Round& round, const Guess& guess, int length);
  // The place in balances_ for this PassFacts::load.
  size_t LoadLevel(int load) const;

  Engine& engine_;
  PrefixCache& prefixes_;
  const SchedulerClock& clock_;
  PassCosts costs_;
  HitRates drafter_rates_;
  // What the engine's drafter has gained, in plain passes, at each octave of load. Its own time is
  // spent whether or not its tokens are verified, so it runs only while it is in credit.
  std::array<double, 12> balances_ = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
};

}  // namespace tandem
