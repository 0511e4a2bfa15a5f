#include "worker/scheduler/speculation/pass_costs.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

namespace tandem {
namespace {

constexpr double kLearningRate = 0.1;
// In octaves of time. A pass that the machine held up says little about its rows.
constexpr double kLargestSurprise = 0.3;
// A draft must promise this much more speed, since the promise may be wrong.
constexpr double kLeastGain = 1.02;

// How much of an octave lies below so many rows.
double Share(int rows, int octave) { return std::clamp(std::log2(rows) - octave, 0.0, 1.0); }

}  // namespace

// Lower than a CPU's, so that good drafts are tried at any load and the truth is learnt.
PassCosts::PassCosts() : powers_{0.1, 0.2, 0.4, 0.6, 0.7, 0.7, 0.7, 0.7, 0.8, 0.8} {}

double PassCosts::Of(int rows) const {
  double octaves = 0;
  for (int i = 0; i < kOctaves && (1 << i) < rows; ++i) octaves += powers_[i] * Share(rows, i);
  return std::exp2(octaves);
}

void PassCosts::Observe(int rows, double seconds) {
  const int before = std::exchange(last_rows_, rows);
  const double ratio = seconds / std::exchange(last_seconds_, seconds);
  if (before == 0 || before == rows || !std::isnormal(ratio)) return;
  const double surprise =
      std::clamp(std::log2(ratio * Of(before) / Of(rows)), -kLargestSurprise, kLargestSurprise);
  for (int i = 0; i < kOctaves; ++i) {
    const double change = kLearningRate * surprise * (Share(rows, i) - Share(before, i));
    powers_[i] = std::clamp(powers_[i] + change, 0.0, 1.0);
  }
}

DraftLengths ChooseLengths(std::span<const std::vector<float>> drafts, int plain_rows,
                           int spare_rows, const PassCosts& costs) {
  std::vector<std::pair<float, int>> offers;  // A token's survival, and its draft.
  for (int i = 0; i < drafts.size(); ++i) {
    for (const float survival : drafts[i]) offers.emplace_back(survival, i);
  }
  std::ranges::sort(offers, std::greater());
  DraftLengths best = {.lengths = std::vector<int>(drafts.size())};
  double best_speed = kLeastGain * plain_rows / costs.Of(plain_rows);
  double tokens = 0;
  for (int rows = 1; rows <= std::min<int>(offers.size(), spare_rows); ++rows) {
    tokens += offers[rows - 1].first;
    const double speed = (plain_rows + tokens) / costs.Of(plain_rows + rows);
    if (speed <= best_speed) continue;
    best_speed = speed;
    best.rows = rows;
    best.tokens = tokens;
  }
  for (int i = 0; i < best.rows; ++i) ++best.lengths[offers[i].second];
  return best;
}

}  // namespace tandem
