// The passes over all of a row's logits, with a warp for each span.

#include <algorithm>

#include "kernels/cuda/logits/logit_scratch.h"

namespace tandem::cuda {
namespace {

constexpr int kMaxWarps = 4;
constexpr int kLaneTokens = kSpanTokens / kWarpLanes;

// Gumbel within 1e-5, for telling which tokens need the exact one.
TANDEM_DEVICE float RoughGumbel(double u) {
  return -logf(u < 0.5 ? -log1pf(-static_cast<float>(u)) : -logf(static_cast<float>(1 - u)));
}

TANDEM_DEVICE int OwnSpan() { return BlockX() * BlockWarps() + Warp(); }

// Calls use(token, x[token]) for this lane's tokens, having loaded them all.
template <class Use>
TANDEM_DEVICE void ForOwnTokens(const float* x, int vocab_size, Use use) {
  const int first = OwnSpan() * kSpanTokens + Lane();
  float values[kLaneTokens];
  TANDEM_UNROLL
  for (int i = 0; i < kLaneTokens; ++i) {
    const int token = first + i * kWarpLanes;
    values[i] = token < vocab_size ? x[token] : 0;
  }
  TANDEM_UNROLL
  for (int i = 0; i < kLaneTokens; ++i) {
    if (first + i * kWarpLanes < vocab_size) use(first + i * kWarpLanes, values[i]);
  }
}

TANDEM_DEVICE uint64_t BestOfSpan(const float* x, int vocab_size) {
  uint64_t best = 0;
  ForOwnTokens(x, vocab_size,
               [&](int token, float value) { best = Max(best, RankOf(value, token)); });
  return WarpReduce(best, Larger());
}

TANDEM_DEVICE bool IsAdjusted(const DeviceJob& job) {
  return job.mask != nullptr || job.bias_count > 0 || job.seen_count > 0;
}

// All of the block calls it, for the block's spans.
TANDEM_DEVICE void Adjust(const DeviceJob& job, float* adjusted) {
  ForOwnTokens(job.logits, job.vocab_size, [&](int token, float value) {
    const bool allowed = job.mask == nullptr || (job.mask[token / 32] >> token % 32 & 1) != 0;
    adjusted[token] = allowed ? value : kMinusInfinity;
  });
  const auto is_own = [](TokenId token) {
    return token / (BlockWarps() * kSpanTokens) == BlockX();
  };
  SyncBlock();
  for (int i = ThreadIndex(); i < job.bias_count; i += BlockThreads()) {
    if (is_own(job.biases[i].token)) adjusted[job.biases[i].token] += job.biases[i].bias;
  }
  SyncBlock();
  const Penalties& penalties = job.penalties;
  for (int i = ThreadIndex(); i < job.seen_count; i += BlockThreads()) {
    if (!is_own(job.seen[i].token)) continue;
    float& x = adjusted[job.seen[i].token];
    x = Penalize(x, job.seen[i].count, penalties.repeat, penalties.frequency, penalties.presence);
  }
  SyncBlock();
}

// Finds each span's best logit, and leaves any adjusted logits in z.
TANDEM_KERNEL(kMaxWarps* kWarpLanes) AdjustKernel(LogitParams p) {
  const DeviceJob& job = p.jobs[BlockY()];
  const LogitScratch scratch(p, BlockY());
  const uint64_t best_raw = BestOfSpan(job.logits, job.vocab_size);
  uint64_t best_adjusted = best_raw;
  if (IsAdjusted(job)) {
    Adjust(job, scratch.z.values);
    best_adjusted = BestOfSpan(scratch.z.values, job.vocab_size);
  }
  if (Lane() != 0 || OwnSpan() >= p.spans) return;
  scratch.best_raw[OwnSpan()] = best_raw;
  scratch.best_adjusted[OwnSpan()] = best_adjusted;
}

// Sets the span's values to value_of(token, x[token]), and sums them up.
template <class ValueOf>
TANDEM_DEVICE void FillSpan(const Series& series, const float* x, int vocab_size,
                            ValueOf value_of) {
  float largest = kMinusInfinity;
  uint64_t mass = 0;
  ForOwnTokens(x, vocab_size, [&](int token, float given) {
    const float value = value_of(token, given);
    series.values[token] = value;
    largest = Max(largest, value);
    if (series.masses != nullptr) mass += ByMass()(value);
  });
  largest = WarpReduce(largest, Larger());
  if (series.masses != nullptr) mass = WarpReduce(mass, Plus());
  if (Lane() != 0) return;
  series.largest[OwnSpan()] = largest;
  if (series.masses != nullptr) series.masses[OwnSpan()] = mass;
}

// Fills in the series that the job needs, unless the row is at fault.
TANDEM_KERNEL(kMaxWarps* kWarpLanes) ScaleKernel(LogitParams p) {
  const DeviceJob& job = p.jobs[BlockY()];
  const LogitScratch scratch(p, BlockY());
  const bool draws = job.samples && job.temperature != 0;
  if (!draws && job.top_logprobs < 0) return;
  const float raw_max = ValueOf(BestRank(scratch.best_raw, job.vocab_size));
  const float max = ValueOf(BestRank(scratch.best_adjusted, job.vocab_size));
  if (!std::isfinite(raw_max) || !std::isfinite(max) || OwnSpan() >= p.spans) return;
  if (job.top_logprobs >= 0) {
    FillSpan(scratch.raw, job.logits, job.vocab_size, [&](int, float x) { return x - raw_max; });
  }
  if (!draws) return;
  FillSpan(scratch.z, IsAdjusted(job) ? scratch.z.values : job.logits, job.vocab_size,
           [&](int, float x) { return (x - max) / job.temperature; });
  if (job.given >= 0) return;
  FillSpan(scratch.rough, scratch.z.values, job.vocab_size, [&](int token, float z) {
    return z >= kKeepAll ? z + RoughGumbel(Uniform(job.noise, job.index, token)) : kMinusInfinity;
  });
}

}  // namespace

void LaunchLogitScans(Context& context, const LogitParams& params) {
  const int warps = std::min(params.spans, kMaxWarps);
  const LaunchShape shape = {.x = DivideUp(params.spans, warps),
                             .y = params.job_count,
                             .threads = warps * kWarpLanes,
                             .shared_bytes = kMaxWarps * sizeof(uint64_t)};
  Launch(context, AdjustKernel, shape, params);
  Launch(context, ScaleKernel, shape, params);
}

}  // namespace tandem::cuda
