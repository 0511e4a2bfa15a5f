#pragma once

#include <cstdint>

namespace tandem {

// The work that checking one output may still do. A step is about one keyword applied to one value.
// Counting steps and not time gives the same verdict on any machine.
class StepBudget {
 public:
  static constexpr int64_t kSteps = 1 << 22;
  static constexpr int64_t kBytesPerStep = 16;  // Of text that is scanned or compared.

  // Returns whether there was enough left.
  bool Spend(int64_t steps) {
    left_ -= steps;
    return !exhausted();
  }
  bool SpendOnBytes(int64_t bytes) { return Spend(1 + bytes / kBytesPerStep); }
  void Exhaust() { left_ = -1; }

  bool exhausted() const { return left_ < 0; }

 private:
  int64_t left_ = kSteps;
};

}  // namespace tandem
