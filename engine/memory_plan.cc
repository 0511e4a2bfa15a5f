#include "engine/memory_plan.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace tandem {
namespace {

constexpr int kMaxLogitRows = 512;
constexpr size_t kDefaultContexts = 16;
constexpr size_t kMaxCacheTokens = 1 << 26;
constexpr size_t kJournalBytes = 256 << 20;
constexpr size_t kMinJournalRows = 32;
constexpr size_t kUsualSequences = 64;
constexpr size_t kFillingSequences = 256;

size_t DivideUp(size_t count, size_t unit) { return (count + unit - 1) / unit; }

// Saving a boundary holds back up to a block of rows, so the journal is never smaller than that.
int TentativeRows(const ModelSizes& sizes, int max_rows) {
  if (sizes.record_columns == 0) return max_rows;
  const size_t rows = std::max({kJournalBytes / (sizeof(float) * sizes.record_columns),
                                kMinJournalRows, static_cast<size_t>(sizes.block_tokens)});
  return std::min<size_t>(rows, max_rows);
}

absl::StatusOr<int> Sequences(const EngineLimits& limits, size_t slot_stride, size_t free_bytes) {
  if (slot_stride == 0) return 0;
  const size_t most = free_bytes / (MemoryPlan::kSlotsPerSequence * slot_stride);
  const size_t usual = limits.fill_memory ? std::clamp<size_t>(most / 2, 1, kFillingSequences)
                                          : std::clamp<size_t>(most / 4, 1, kUsualSequences);
  const size_t sequences = limits.max_sequences > 0 ? limits.max_sequences : usual;
  if (sequences <= most) return sequences;
  return absl::ResourceExhaustedError(
      absl::StrCat("the fixed state of ", sequences, " sequences does not fit: the free ",
                   free_bytes >> 20, " MiB hold that of ", most, " (see --max-sequences)"));
}

absl::StatusOr<int> CacheTokens(const ModelSizes& sizes, const EngineLimits& limits, int context,
                                size_t free_bytes) {
  const size_t block = sizes.block_tokens;
  const size_t block_bytes =
      std::max<size_t>(sizes.cache.total_page_bytes() * (block / kPageTokens), 1);
  const size_t most = std::min(free_bytes / block_bytes, kMaxCacheTokens / block);
  const size_t usual =
      limits.fill_memory ? most : std::min(most / 2, kDefaultContexts * DivideUp(context, block));
  const size_t blocks = limits.cache_tokens > 0 ? DivideUp(limits.cache_tokens, block) : usual;
  if (blocks > 0 && blocks <= most) return blocks * block;
  return absl::ResourceExhaustedError(absl::StrCat(
      "a cache of ", std::max<size_t>(blocks, 1) * block, " tokens does not fit: the free ",
      free_bytes >> 20, " MiB hold ", most * block, " (see --cache-tokens)"));
}

}  // namespace

absl::StatusOr<MemoryPlan> MemoryPlan::Make(const ModelSizes& sizes, const EngineLimits& limits,
                                            size_t free_bytes) {
  if (limits.context_length < 0 || limits.cache_tokens < 0 || limits.max_batch_tokens < 1 ||
      limits.max_sequences < 0) {
    return absl::InvalidArgumentError("the context, cache and batch sizes must be positive");
  }
  if (limits.context_length > sizes.shape.context_length) {
    return absl::InvalidArgumentError(absl::StrCat("--context is ", limits.context_length,
                                                   "; the model allows at most ",
                                                   sizes.shape.context_length));
  }
  MemoryPlan plan;
  EngineInfo& info = plan.info;
  info.vocab_size = sizes.shape.vocab_size;
  info.context_length =
      limits.context_length > 0 ? limits.context_length : sizes.shape.context_length;
  info.block_tokens = sizes.block_tokens;
  info.max_rows = limits.max_batch_tokens;
  info.max_logit_rows = std::min(info.max_rows, kMaxLogitRows);
  info.max_tentative_rows = TentativeRows(sizes, info.max_rows);
  info.draft_block = sizes.draft_block;
  if (info.draft_block > 0 && info.max_drafts() == 0) {
    return absl::InvalidArgumentError(absl::StrCat("--max-batch-tokens is ", info.max_rows,
                                                   "; the drafter needs ", info.draft_block + 1));
  }
  plan.pass_bytes = sizeof(float) * (size_t{1} * info.max_rows * sizes.scratch_columns +
                                     size_t{1} * info.max_logit_rows * sizes.shape.vocab_size +
                                     size_t{1} * info.max_tentative_rows * sizes.record_columns);
  plan.slot_stride = DivideUp(sizes.slot_bytes, kSlotAlignment) * kSlotAlignment;
  const size_t block_bytes = sizes.cache.page_bytes * (sizes.block_tokens / kPageTokens);
  plan.pass_bytes += block_bytes + plan.slot_stride;
  free_bytes -= std::min(free_bytes, plan.pass_bytes);

  ASSIGN_OR_RETURN(info.max_sequences, Sequences(limits, plan.slot_stride, free_bytes));
  info.max_running = info.max_sequences > 0 ? info.max_sequences : limits.max_sequences;
  free_bytes -= plan.slots() * plan.slot_stride;

  ASSIGN_OR_RETURN(info.cache_tokens, CacheTokens(sizes, limits, info.context_length, free_bytes));
  plan.blocks = info.cache_tokens / info.block_tokens * sizes.cache.count();
  plan.cache_bytes = plan.blocks * block_bytes;
  return plan;
}

}  // namespace tandem
