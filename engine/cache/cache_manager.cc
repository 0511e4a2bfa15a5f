#include "engine/cache/cache_manager.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace tandem {
namespace {

template <class... Parts>
absl::Status InvalidStep(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

absl::StatusOr<std::vector<Extension>> ListExtensions(const StackedStep& step) {
  std::vector<Extension> extensions;
  std::vector<const SequenceState*> states;
  for (const RowGroup& group : step.groups) {
    const int rows = group.tokens.size();
    const bool shared = group.row_state == RowState::kShared;
    if (rows == 0 || group.states.size() != (shared ? 1 : rows)) {
      return InvalidStep("a group has ", rows, " rows and ", group.states.size(), " states");
    }
    if (group.tentative_rows < 0 || group.tentative_rows > (shared ? rows : 0)) {
      return InvalidStep("a group cannot have ", group.tentative_rows, " tentative rows");
    }
    for (SequenceState* state : group.states) {
      extensions.push_back({state, shared ? rows : 1, group.tentative_rows, group.mid_prompt});
      states.push_back(state);
    }
  }
  std::ranges::sort(states);
  if (std::ranges::adjacent_find(states) != states.end()) {
    return InvalidStep("a sequence appears twice in the step");
  }
  return extensions;
}

}  // namespace

CacheManager::CacheManager(const MemoryPlan& plan, CacheGroups groups)
    : info_(plan.info), groups_(std::move(groups)), pool_(plan.blocks) {
  if (plan.slots() > 0) fixed_.emplace(plan);
}

int CacheManager::free_tokens() const {
  return pool_.free_blocks() / groups_.count() * info_.block_tokens;
}

// Rounded up as the free tokens are rounded down, so that without sequences they add up.
int CacheManager::shared_tokens() const {
  return (pool_.shared_blocks() + groups_.count() - 1) / groups_.count() * info_.block_tokens;
}

absl::StatusOr<std::unique_ptr<SequenceState>> CacheManager::NewState(AdapterId adapter) {
  std::unique_ptr<SequenceState> state(
      new SequenceState(pool_, groups_, info_.block_tokens, adapter));
  if (fixed_) {
    RETURN_IF_ERROR(fixed_->Join(*state));
  }
  return state;
}

bool CacheManager::Reserve(SequenceState& state, int length) {
  return state.pages_.Reserve(length, std::min(length, state.length() + info_.max_rows));
}

absl::StatusOr<Step> CacheManager::PlanForward(const StackedStep& step, int draws) {
  std::vector<Extension> extensions;
  ASSIGN_OR_RETURN(Step placed, Place(step, draws, extensions));
  if (fixed_) {
    fixed_->CatchUp();
    RETURN_IF_ERROR(fixed_->HoldRows(extensions, placed.rows));
    fixed_->MoveWorkTo(placed);
  }
  for (const Extension& extension : extensions) {
    SequenceState& state = *extension.state;
    state.length_ += extension.rows - extension.tentative_rows;
    state.tentative_rows_ = extension.tentative_rows;
    // The device runs steps in order, so a later one may take these pages at once.
    state.pages_.Slide(state.length_);
    if (!extension.mid_prompt) state.pages_.KeepWindowShares(state.length_);
  }
  if (fixed_) fixed_->Advance(extensions, placed.rows);
  return placed;
}

absl::StatusOr<Step> CacheManager::PlanDraft(const StackedStep& blocks) {
  std::vector<Extension> extensions;
  ASSIGN_OR_RETURN(Step placed, Place(blocks, /*draws=*/0, extensions));
  placed.drafts = true;
  if (fixed_) {
    fixed_->CatchUp();
    fixed_->MoveWorkTo(placed);
  }
  return placed;
}

absl::StatusOr<Step> CacheManager::Place(const StackedStep& step, int draws,
                                         std::vector<Extension>& extensions) {
  ASSIGN_OR_RETURN(extensions, ListExtensions(step));
  Step placed = {.logit_rows = step.logit_rows, .shows_experts = step.shows_experts};
  for (const RowGroup& group : step.groups) {
    placed.tokens.insert(placed.tokens.end(), group.tokens.begin(), group.tokens.end());
  }
  RETURN_IF_ERROR(CheckRows(placed, draws));
  placed.rows.ranges.reserve(extensions.size());
  for (const Extension& extension : extensions) {
    SequenceState& state = *extension.state;
    const int end = state.length() + extension.rows;
    if (state.tentative_rows_ > 0) return InvalidStep("a sequence's last pass awaits Commit");
    if (end > info_.context_length) {
      return InvalidStep("a sequence would have ", end, " tokens; the context is ",
                         info_.context_length);
    }
    if (!Reserve(state, end)) return absl::ResourceExhaustedError("the cache is full");
    placed.rows.ranges.push_back({.rows = extension.rows,
                                  .first_position = state.length(),
                                  .pages = state.pages_.Pages(end),
                                  .slot = state.fixed_.slot,
                                  .adapter = state.adapter()});
  }
  return placed;
}

absl::Status CacheManager::CheckRows(const Step& step, int draws) const {
  const int rows = step.tokens.size();
  if (rows == 0 || rows > info_.max_rows) {
    return InvalidStep("the step has ", rows, " rows; a pass takes 1 to ", info_.max_rows);
  }
  const int most_logit_rows = std::min(rows, info_.max_logit_rows);
  if (step.logit_rows.size() > most_logit_rows) {
    return InvalidStep("the step asks for ", step.logit_rows.size(), " rows of logits; at most ",
                       most_logit_rows, " fit");
  }
  for (const TokenId token : step.tokens) {
    const bool known =
        IsWinner(token) ? DrawOf(token) < draws : token != kNoToken && token < info_.vocab_size;
    if (!known) return InvalidStep("token ", token, " is outside [0, ", info_.vocab_size, ")");
  }
  for (const int row : step.logit_rows) {
    if (row < 0 || row >= rows)
      return InvalidStep("logit row ", row, " is outside [0, ", rows, ")");
  }
  return absl::OkStatus();
}

absl::Status CacheManager::Commit(SequenceState& state, int rows) const {
  if (rows < 0 || rows > state.tentative_rows_) {
    return InvalidStep("cannot keep ", rows, " of ", state.tentative_rows_, " tentative rows");
  }
  state.length_ += rows;
  state.tentative_rows_ = 0;
  return absl::OkStatus();
}

std::unique_ptr<StateBlock> CacheManager::Share(SequenceState& state, int index) const {
  auto block = std::make_unique<StateBlock>();
  Complete(*block, state, index);
  block->full_ = state.pages_.ShareFull(index);
  return block;
}

void CacheManager::Complete(StateBlock& block, SequenceState& state, int index) const {
  const int end = (index + 1) * info_.block_tokens;
  CHECK_LE(end, state.length());
  if (!block.has_window()) block.window_ = state.pages_.ShareWindow(index);
  if (!block.has_fixed_state() && state.fixed_.saved_position == end) {
    block.saved_ = state.fixed_.saved;
  }
}

int CacheManager::FirstWindowBlock(int blocks) const {
  if (groups_.windowed == 0) return blocks;
  return groups_.FirstInWindow(blocks * info_.block_tokens) / info_.block_tokens;
}

int CacheManager::CountResumable(std::span<const StateBlock* const> blocks) const {
  int most = 0;
  int windows_from = 0;  // Every block from this one up to `count` has its window.
  for (int count = 1; count <= std::ssize(blocks); ++count) {
    const StateBlock& last = *blocks[count - 1];
    if (!last.has_window()) windows_from = count;
    if (windows_from <= FirstWindowBlock(count) && (!fixed_ || last.has_fixed_state()))
      most = count;
  }
  return most;
}

absl::Status CacheManager::Restore(SequenceState& state,
                                   std::span<const StateBlock* const> blocks) {
  const int count = blocks.size();
  if (!state.pages_.empty()) return InvalidStep("only a new state can be restored");
  if (CountResumable(blocks) != count) return InvalidStep("the last block is not resumable");
  if (count == 0) return absl::OkStatus();
  const int first_window_block = FirstWindowBlock(count);
  for (int index = 0; index < count; ++index) {
    const StateBlock& block = *blocks[index];
    state.pages_.Append(*block.full_, index >= first_window_block ? block.window_.get() : nullptr);
  }
  state.length_ = count * info_.block_tokens;
  if (fixed_) fixed_->Restore(state, blocks.back()->saved_);
  return absl::OkStatus();
}

}  // namespace tandem
