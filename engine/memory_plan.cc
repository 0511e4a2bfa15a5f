#include "engine/memory_plan.h"

#include <algorithm>
#include <climits>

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

// What follows from the limits and from the model as a whole.
absl::StatusOr<EngineInfo> PassLimits(const ModelSizes& sizes, const EngineLimits& limits) {
  if (limits.context_length < 0 || limits.cache_tokens < 0 || limits.max_batch_tokens < 1 ||
      limits.max_sequences < 0) {
    return absl::InvalidArgumentError("the context, cache and batch sizes must be positive");
  }
  if (limits.context_length > sizes.shape.context_length) {
    return absl::InvalidArgumentError(absl::StrCat("--context is ", limits.context_length,
                                                   "; the model allows at most ",
                                                   sizes.shape.context_length));
  }
  EngineInfo info;
  info.vocab_size = sizes.shape.vocab_size;
  info.context_length =
      limits.context_length > 0 ? limits.context_length : sizes.shape.context_length;
  info.block_tokens = sizes.block_tokens;
  info.max_rows = limits.max_batch_tokens;
  info.max_logit_rows = std::min(info.max_rows, kMaxLogitRows);
  info.max_tentative_rows = info.max_rows;
  info.draft_block = sizes.draft_block;
  if (info.draft_block > 0 && info.max_drafts() == 0) {
    return absl::InvalidArgumentError(absl::StrCat("--max-batch-tokens is ", info.max_rows,
                                                   "; the drafter needs ", info.draft_block + 1));
  }
  return info;
}

size_t BlockBytes(const ModelSizes& sizes) {
  return sizes.cache.page_bytes * (sizes.block_tokens / kPageTokens);
}

// Its buffers of a pass and the size of its slots.
MemoryPlan PlanPasses(const ModelSizes& sizes, const EngineInfo& info) {
  const size_t row_columns =
      sizes.scratch_columns + sizes.incoming_columns + sizes.outgoing_columns;
  const size_t logit_columns = sizes.stage.is_last() ? info.vocab_size : 0;
  MemoryPlan plan;
  plan.slot_stride =
      DivideUp(sizes.slot_bytes, MemoryPlan::kSlotAlignment) * MemoryPlan::kSlotAlignment;
  plan.pass_bytes =
      sizeof(float) * (info.max_rows * row_columns + info.max_logit_rows * logit_columns +
                       size_t{1} * info.max_tentative_rows * sizes.record_columns) +
      BlockBytes(sizes) + plan.slot_stride;
  return plan;
}

}  // namespace

absl::StatusOr<std::vector<MemoryPlan>> MemoryPlan::Make(std::span<const StageRoom> stages,
                                                         const EngineLimits& limits) {
  ASSIGN_OR_RETURN(EngineInfo info, PassLimits(*stages[0].sizes, limits));
  info.stages = stages.size();
  for (const StageRoom& stage : stages) {
    info.max_tentative_rows = TentativeRows(*stage.sizes, info.max_tentative_rows);
  }

  std::vector<MemoryPlan> plans;
  std::vector<size_t> free_bytes;  // Of each stage, after its buffers of a pass.
  for (const StageRoom& stage : stages) {
    const MemoryPlan& plan = plans.emplace_back(PlanPasses(*stage.sizes, info));
    free_bytes.push_back(stage.free_bytes - std::min(stage.free_bytes, plan.pass_bytes));
    if (plan.slot_stride == 0) continue;
    ASSIGN_OR_RETURN(const int sequences, Sequences(limits, plan.slot_stride, free_bytes.back()));
    if (info.max_sequences == 0 || sequences < info.max_sequences) info.max_sequences = sequences;
  }
  info.max_running = info.max_sequences > 0 ? info.max_sequences : limits.max_sequences;

  info.cache_tokens = INT_MAX;
  for (size_t i = 0; i < stages.size(); ++i) {
    const size_t slot_bytes = plans[i].slot_stride * kSlotsPerSequence * info.max_sequences;
    ASSIGN_OR_RETURN(const int tokens, CacheTokens(*stages[i].sizes, limits, info.context_length,
                                                   free_bytes[i] - slot_bytes));
    info.cache_tokens = std::min(info.cache_tokens, tokens);
  }
  for (size_t i = 0; i < stages.size(); ++i) {
    plans[i].info = info;
    plans[i].blocks = info.cache_tokens / info.block_tokens * stages[i].sizes->cache.count();
    plans[i].cache_bytes = plans[i].blocks * BlockBytes(*stages[i].sizes);
  }
  return plans;
}

}  // namespace tandem
