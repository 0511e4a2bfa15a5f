#pragma once

#include <array>
#include <chrono>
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
  Speculator(Engine& engine, PrefixCache& prefixes) : engine_(engine), prefixes_(prefixes) {}

  const PassCosts& costs() const { return costs_; }

  // Adds drafts to the plan's decoding rows. `pending` sequences still await Commit.
  void Extend(PassPlan& plan, int pending);
  // For the plan that was last extended: how long its pass and its logits took.
  void Observe(const PassPlan& plan, std::chrono::duration<double> time);

 private:
  struct Round {
    Chunk* chunk;
    int most;  // Tokens.
  };

  std::vector<Round> Rounds(PassPlan& plan) const;
  void RunDrafter(std::span<const Round> rounds, int plain_rows);
  int Attach(const Round& round, const Guess& guess, int length);
  double& Balance(int plain_rows);

  Engine& engine_;
  PrefixCache& prefixes_;
  PassCosts costs_;
  HitRates drafter_rates_;
  // What the engine's drafter has gained, in plain passes, at each octave of load. Its own time is
  // spent whether or not its tokens are verified, so it runs only while it is in credit.
  std::array<double, 12> balances_ = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};

  // The last plan.
  int plain_rows_ = 0;
  double expected_tokens_ = 0;
  std::chrono::duration<double> drafter_time_{0};
};

}  // namespace tandem
