#pragma once

#include <cstdint>
#include <utility>

namespace tandem {

// Tells a busy worker from a stuck one. It counts ticks and reads no clock, so time in which the
// whole process was stopped does not count as a stall. One thread at a time.
class StallWatch {
 public:
  explicit StallWatch(int limit_ticks) : limit_ticks_(limit_ticks) {}

  // `progress` is any counter that changes while work gets done.
  void Tick(bool busy, uint64_t progress) {
    const bool moved = std::exchange(progress_, progress) != progress;
    ticks_without_progress_ = busy && !moved ? ticks_without_progress_ + 1 : 0;
  }

  bool stalled() const { return ticks_without_progress_ >= limit_ticks_; }
  // The stall has lasted so long that only a restart will help.
  bool needs_restart() const { return ticks_without_progress_ >= kRestartFactor * limit_ticks_; }

 private:
  static constexpr int kRestartFactor = 20;

  int limit_ticks_;
  int ticks_without_progress_ = 0;
  uint64_t progress_ = 0;
};

}  // namespace tandem
