#include "worker/scheduler/prompt_pacer.h"

#include <algorithm>
#include <climits>

namespace tandem {
namespace {

// Each prompt may add this many times what decoding alone would take. So one prompt makes the gap
// between tokens 2.1 times the usual, and itself takes 1.9 times as long as alone.
constexpr double kPromptShare = 1.1;
constexpr double kUnnoticedSeconds = 0.01;
constexpr int kFewestRows = 4;
constexpr int kRowsToLearnFrom = 16;

void Blend(double sample, double& mean) { mean = mean == 0 ? sample : mean + (sample - mean) / 5; }

}  // namespace

int PromptPacer::PromptRows(int decoding_rows, int prompts) const {
  if (decoding_rows == 0 || lone_row_seconds_ == 0) return INT_MAX;
  if (prompt_row_seconds_ == 0) return kRowsToLearnFrom;
  const double usual = lone_row_seconds_ * costs_.Of(decoding_rows);
  const double allowed = std::max(kPromptShare * prompts * usual, kUnnoticedSeconds);
  return static_cast<int>(std::clamp<double>(allowed / prompt_row_seconds_, kFewestRows, INT_MAX));
}

void PromptPacer::Observe(int decoding_rows, int prompt_rows, double seconds) {
  if (prompt_rows == 0) return Blend(seconds / costs_.Of(decoding_rows), lone_row_seconds_);
  const double usual = decoding_rows > 0 ? lone_row_seconds_ * costs_.Of(decoding_rows) : 0;
  // A pass that was quicker than usual must not make rows look free.
  const double added = std::max(seconds - usual, seconds / 10);
  Blend(added / prompt_rows, prompt_row_seconds_);
}

}  // namespace tandem
