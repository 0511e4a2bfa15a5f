#pragma once

// What the kernels that process logits pass on to each other.

#include "kernels/cuda/device.h"
#include "kernels/cuda/logits/logits_kernel.h"
#include "proto/sampling/floors.h"

namespace tandem::cuda {

inline constexpr float kLeastWithMass = -29;  // Below this, Mass rounds to 0.
inline constexpr uint32_t kNanOrder = ~0U;

// Sorts by value, and then the lower token first.
TANDEM_DEVICE uint64_t RankOf(float value, TokenId token) {
  return uint64_t{std::isnan(value) ? kNanOrder : OrderOf(value)} << 32 |
         ~static_cast<uint32_t>(token);
}
TANDEM_DEVICE float ValueOf(uint64_t rank) { return FloatOfOrder(rank >> 32); }
TANDEM_DEVICE TokenId TokenOf(uint64_t rank) { return ~static_cast<uint32_t>(rank); }

struct ByMass {
  TANDEM_DEVICE uint64_t operator()(float z) const { return z < kLeastWithMass ? 0 : Mass(z); }
};

struct ByCount {
  TANDEM_DEVICE uint64_t operator()(float /*z*/) const { return 1; }
};

// A value for each token, with each span's largest and its Mass.
struct Series {
  float* values;
  float* largest;
  uint64_t* masses;  // Null for scores, which have none.
};

// One row's part of the scratch.
struct LogitScratch {
  TANDEM_DEVICE LogitScratch(const LogitParams& p, int job) {
    std::byte* next = p.scratch + job * kScratchBytesPerSpan * p.spans;
    const auto take = [&]<class T>(T*& array, int each_span) {
      array = reinterpret_cast<T*>(next);
      next += sizeof(T) * each_span * p.spans;
    };
    take(scores, kSpanTokens);
    take(best_raw, 1);
    take(best_adjusted, 1);
    take(z.masses, 1);
    take(raw.masses, 1);
    take(tokens, kSpanTokens);
    take(z.values, kSpanTokens);
    take(raw.values, kSpanTokens);
    take(rough.values, kSpanTokens);
    take(z.largest, 1);
    take(raw.largest, 1);
    take(rough.largest, 1);
  }

  uint64_t* best_raw;       // Each span's best rank,
  uint64_t* best_adjusted;  // and that after the mask, the biases and the penalties.
  Series z;                 // The adjusted logits less their largest, over the temperature.
  Series raw;               // The logits less their largest, for log probabilities.
  Series rough = {};        // z plus the draw's noise, within 1e-5.
  TokenId* tokens;          // A list of some.
  double* scores;           // Exact, of the tokens in that list.
};

// The best of a row's ranks, one for each span. All of the block calls it, and gets the result.
TANDEM_DEVICE uint64_t BestRank(const uint64_t* ranks, int vocab_size) {
  uint64_t best = 0;
  for (int span = ThreadIndex(); span < DivideUp(vocab_size, kSpanTokens); span += BlockThreads()) {
    best = Max(best, ranks[span]);
  }
  return BlockReduce(best, Larger(), Shared<uint64_t>());
}

// Fills in all but the lists.
void LaunchLogitScans(Context& context, const LogitParams& params);

}  // namespace tandem::cuda
