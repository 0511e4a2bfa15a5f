#pragma once

// What the logit kernel and the code that feeds it agree on.

#include "kernels/cuda/context.h"
#include "proto/sampling/row.h"

namespace tandem::cuda {

// What a row leaves in device memory. Its candidates follow it.
struct RowResult {
  double bound;
  float lse;
  RowFault fault;
  int candidates;
  int top_count;
  int rank;
  TokenLogprob top[kMaxTopLogprobs];
};

// A RowJob whose pointers are the device's.
struct DeviceJob {
  const float* logits;
  int vocab_size;
  RowResult* result;
  TokenId* winner;  // Unless it is null, it gets the BestCandidate.

  bool samples;  // If not, `given` is scored under the raw distribution.
  float temperature;
  uint32_t top_k;
  float top_p;
  float min_p_floor;
  bool mirostat;
  double mu;
  Penalties penalties;
  const uint32_t* mask;  // May be null.
  const LogitBias* biases;
  int bias_count;
  const SeenToken* seen;
  int seen_count;

  NoiseKey noise;
  uint32_t index;
  int candidates;
  TokenId given;     // -1 if none.
  int top_logprobs;  // -1 if no log probabilities are wanted.
  bool sampled_top;  // Only with log probabilities and `samples`.
  bool ranks;
};

// A row is cut into spans, each of which a warp sums up, so that later searches can skip most.
inline constexpr int kSpanTokens = 256;
// For each token: a double, three floats and a token. For each span: four ranks or masses, and
// three floats.
inline constexpr size_t kScratchBytesPerSpan = 24 * kSpanTokens + 48;

struct LogitParams {
  const DeviceJob* jobs;
  int job_count;
  std::byte* scratch;  // [job_count, spans * kScratchBytesPerSpan]
  int spans;           // Enough for every vocabulary.
};

// Two kernels with many blocks for each row pass over its tokens, and then one block chooses.
void LaunchLogits(Context& context, const LogitParams& params);

}  // namespace tandem::cuda
