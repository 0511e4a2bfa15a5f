#pragma once

#include <functional>
#include <memory>

#include "router/dispatch/call.h"

namespace tandem {

// Runs calls' turns (see turn.h) on threads of its choice.
class TurnExecutor {
 public:
  using RunTurn = std::function<void(std::shared_ptr<Call>)>;

  virtual ~TurnExecutor() = default;

  // Has one turn of the call run later, never within this method. The dispatcher's mutex is held.
  virtual void Post(Call& call) = 0;
  // Waits for the turns that are running. Those that have not started never will.
  virtual void Stop() = 0;
};

// The executor of a real router: pools of threads, each fair among API keys.
std::unique_ptr<TurnExecutor> NewTurnPools(const TurnExecutor::RunTurn& run_turn);

}  // namespace tandem
