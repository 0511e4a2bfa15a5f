#pragma once

#include <cstdint>
#include <utility>

namespace tandem {

// Tells a busy worker from a stuck one. It counts beats and reads no clock, so time in which the
// whole process was stopped is not held against the pass.
class StallWatch {
 public:
  explicit StallWatch(int limit_beats) : limit_(limit_beats) {}

  void Beat(bool busy, uint64_t progress) {
    const bool moved = std::exchange(progress_, progress) != progress;
    still_beats_ = busy && !moved ? still_beats_ + 1 : 0;
  }

  bool stalled() const { return still_beats_ >= limit_; }
  // Only a restart will help.
  bool hopeless() const { return still_beats_ >= kLimitsOfHope * limit_; }

 private:
  static constexpr int kLimitsOfHope = 20;

  int limit_;
  int still_beats_ = 0;
  uint64_t progress_ = 0;
};

}  // namespace tandem
