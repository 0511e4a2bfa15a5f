#pragma once

#include <array>
#include <span>
#include <vector>

namespace tandem {

// How the time of a pass grows with its rows, learnt from the passes themselves. A machine's speed
// drifts and contexts grow, so only the ratio of one pass to the next is believed.
class PassCosts {
 public:
  PassCosts();

  // As a multiple of one row's.
  double Of(int rows) const;
  // For a pass in which every row got logits.
  void Observe(int rows, double seconds);
  // For any other.
  void Interrupt() { last_rows_ = 0; }

 private:
  static constexpr int kOctaves = 10;

  // From 2^i rows to twice as many, time grows as rows to this power.
  std::array<double, kOctaves> powers_;
  int last_rows_ = 0;
  double last_seconds_ = 0;
};

struct DraftLengths {
  std::vector<int> lengths;
  int rows = 0;       // In all.
  double tokens = 0;  // That they are expected to gain.
};

// How much of each draft to add to a pass of `plain_rows`, for the most tokens in a given time.
// Each draft comes as Guess::Survival.
DraftLengths ChooseLengths(std::span<const std::vector<float>> drafts, int plain_rows,
                           int spare_rows, const PassCosts& costs);

}  // namespace tandem
