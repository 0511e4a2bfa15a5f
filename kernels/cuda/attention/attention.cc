#include "kernels/cuda/attention/attention.h"

#include <cmath>
#include <numbers>

#include "absl/strings/str_cat.h"
#include "kernels/cuda/kernel_table.h"

namespace tandem::cuda {
namespace {

// With this many blocks for each multiprocessor, splitting the keys gains nothing.
constexpr int kEnoughBlocks = 16;

// Keys and values of up to so many bytes stay in the L2 cache until they are used.
constexpr size_t kMostPrefetchedBytes = 16 << 20;

void LaunchAttention(Context& context, const AttentionParams& params, bool short_ranges) {
  context.stream.LaunchDependent(AttentionKernelAddress(params.layout.dim, short_ranges),
                                 params.Shape(DivideUp(params.queries, kWarpQueries)), params);
}

}  // namespace

void Attention::Plan(int group, int warps) {
  const std::array<uint64_t, 3> wanted = {context_.pass_number, static_cast<uint64_t>(group),
                                          static_cast<uint64_t>(warps)};
  if (planned_for_ == wanted) return;
  planned_for_ = wanted;
  short_.items.clear();
  long_.items.clear();
  for (int range = 0; range < context_.ranges.size(); ++range) {
    const int queries = context_.ranges[range].rows * group;
    const bool is_short = queries <= kMaxShortQueries;
    const int size = kWarpQueries * (is_short ? 1 : warps);
    // Later rows see more keys, so they start first.
    for (int first = (queries - 1) / size * size; first >= 0; first -= size) {
      (is_short ? short_ : long_).items.push_back({range, first, std::min(size, queries - first)});
    }
  }
  for (Batch* batch : {&short_, &long_}) {
    if (batch->items.empty()) continue;
    batch->staged = context_.stream.Stage<AttentionItem>(batch->items);
    batch->queries = std::ranges::max(batch->items, {}, &AttentionItem::queries).queries;
  }
}

int Attention::SegmentsWorthSplitting(const AttentionParams& params) const {
  const size_t blocks = static_cast<size_t>(params.item_count) * params.shape.kv_heads;
  if (blocks >= std::min(kEnoughBlocks * context_.multiprocessors, kArrivalCounters)) return 1;
  int most = 1;
  for (const AttentionItem& item : short_.items) {
    const RowRange& range = context_.ranges[item.range];
    const KeySpan keys(params.shape, item, range.first_position, range.rows);
    most = std::max(most, keys.segments());
  }
  const int segments = Bucket(most);
  return segments < 1 << 16 ? segments : 1;
}

// Each segment of keys gets a block of its own, for as many items at a time as the workspace holds
// partial results for.
void Attention::LaunchShortRanges(AttentionParams params) {
  const int segments = SegmentsWorthSplitting(params);
  const size_t item_bytes = sizeof(float) * params.shape.kv_heads * params.queries * segments *
                            PartialFloats(params.layout.dim);
  const int fitting = static_cast<int>(context_.workspace.size() / item_bytes);
  const size_t most_pages =
      static_cast<size_t>(params.item_count) * segments * kSegmentKeys / kPageTokens;
  params.prefetches =
      most_pages * params.layout.bytes(params.shape.kv_heads) <= kMostPrefetchedBytes;
  if (segments == 1 || fitting == 0) {
    return LaunchAttention(context_, params, /*short_ranges=*/true);
  }
  params.segments = segments;
  params.arrivals = context_.arrivals;
  params.partials = reinterpret_cast<float*>(context_.workspace.data());
  for (int left = params.item_count; left > 0; left -= params.item_count) {
    params.item_count = std::min(left, fitting);
    LaunchAttention(context_, params, /*short_ranges=*/true);
    params.items += params.item_count;
  }
}

void Attention::LaunchLongRanges(const AttentionParams& params) {
  const int longest = std::ranges::max(context_.ranges, {}, &RowRange::rows).rows;
  const Operation operation = {.kind = Operation::Kind::kAttention, .attention = params.shape};
  const FastKernel* fast_kernel = context_.kernels->Chosen(operation, longest);
  // It loads two values of a query at once.
  const bool aligned =
      reinterpret_cast<uintptr_t>(params.qkv.data) % 8 == 0 && params.qkv.columns % 2 == 0;
  if (fast_kernel != nullptr && aligned)
    return context_.stream.CallKernel(fast_kernel->call, params);
  LaunchAttention(context_, params, /*short_ranges=*/false);
}

void Attention::Attend(const AttentionShape& shape, Tensor qkv, KvView cache, Tensor sinks,
                       Tensor out) {
  if (shape.head_dim > kMaxHeadDim) {
    return context_.stream.Fail(absl::StrCat("head_dim is ", shape.head_dim, "; at most ",
                                             kMaxHeadDim, " is supported (see --device)"));
  }
  const KvLayout layout = KvLayout::For(shape, context_);
  const auto fits = [&](int stages, int warps) {
    return AttentionSharedBytes(layout, stages, warps) <= context_.max_shared_bytes;
  };
  // Wide heads in float32 leave no room for a second stage on cards with 99 KB.
  const int stages = fits(2, 1) ? 2 : 1;
  int warps = kMaxAttentionWarps;
  while (warps > 1 && !fits(stages, warps)) warps /= 2;
  Plan(shape.heads / shape.kv_heads, warps);

  for (const Batch* batch : {&long_, &short_}) {
    if (batch->items.empty()) continue;
    AttentionParams params = {shape, qkv, out, cache, layout, context_.pass, batch->staged};
    params.item_count = batch->items.size();
    params.queries = batch->queries;
    params.stages = stages;
    params.segments = 1;
    params.sinks = sinks.data;
    params.scale = std::numbers::log2e_v<float> / std::sqrt(static_cast<float>(shape.head_dim));
    if (batch == &short_) {
      LaunchShortRanges(params);
    } else {
      LaunchLongRanges(params);
    }
  }
}

}  // namespace tandem::cuda
