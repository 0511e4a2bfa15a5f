#include "router/dispatch/turn_executor.h"

#include <algorithm>
#include <cstdint>
#include <thread>

#include "router/request/fair_pool.h"

namespace tandem {
namespace {

int Cores() { return static_cast<int>(std::thread::hardware_concurrency()); }

// A grammar can make a token cost any amount of time. So calls with masks do not share threads with
// calls without, and those that have proved slow do not share threads with the rest.
class TurnPools final : public TurnExecutor {
 public:
  explicit TurnPools(const RunTurn& run_turn)
      : plain_(std::clamp(Cores() / 2, 2, 4), run_turn),
        grammar_(std::clamp(Cores(), 2, 8), run_turn),
        slow_(std::clamp(Cores() / 4, 1, 4), run_turn) {}

  void Post(Call& call) override {
    if (call.end || !call.generation().masked()) {
      return plain_.Post(call.key, /*request=*/0, call.shared_from_this());
    }
    // The choices of a request share one pin, so its address stands for the request.
    const auto request = reinterpret_cast<uintptr_t>(call.class_pin.get());
    Pool& pool = call.progress.slow ? slow_ : grammar_;
    pool.Post(call.key, request, call.shared_from_this());
  }

  void Stop() override {
    for (Pool* pool : {&plain_, &grammar_, &slow_}) pool->Stop();
  }

 private:
  using Pool = FairPool<std::shared_ptr<Call>>;

  Pool plain_;
  Pool grammar_;
  Pool slow_;
};

}  // namespace

std::unique_ptr<TurnExecutor> NewTurnPools(const TurnExecutor::RunTurn& run_turn) {
  return std::make_unique<TurnPools>(run_turn);
}

}  // namespace tandem
