#include "engine/check_step.h"

#include <algorithm>
#include <array>
#include <span>
#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

namespace tandem {
namespace {

class StepChecker {
 public:
  StepChecker(const MemoryPlan& plan, const ModelSizes& sizes)
      : plan_(plan), info_(plan.info), groups_(sizes.cache) {}

  absl::Status Check(const Step& step) const {
    for (const StepReplay& replay : step.replays) {
      RETURN_IF_ERROR(CheckCopies(replay.copies));
      ASSIGN_OR_RETURN(const int rows, CountRows(replay.rows));
      RETURN_IF_ERROR(Within("the count of records", replay.rows.journal_rows.size(), rows, rows));
      RETURN_IF_ERROR(AllBelow("a record", replay.rows.journal_rows, info_.max_tentative_rows));
    }
    RETURN_IF_ERROR(CheckCopies(step.copies));
    ASSIGN_OR_RETURN(const int rows, CountRows(step.rows));
    RETURN_IF_ERROR(Within("the count of tokens", step.tokens.size(), rows, rows));
    for (const TokenId token : step.tokens) {
      RETURN_IF_ERROR(
          Within("a token", token, WinnerOf(info_.max_logit_rows - 1), info_.vocab_size - 1));
    }
    RETURN_IF_ERROR(Within("the count of logit rows", step.logit_rows.size(), 0,
                           std::min(rows, info_.max_logit_rows)));
    RETURN_IF_ERROR(AllBelow("a logit row", step.logit_rows, rows));
    RETURN_IF_ERROR(AllBelow("a held row", step.rows.journal_rows, rows));
    RETURN_IF_ERROR(Within("the first record", step.rows.first_record, 0,
                           info_.max_tentative_rows - std::ssize(step.rows.journal_rows)));
    for (const StepRange& range : step.rows.ranges) {
      RETURN_IF_ERROR(CheckPages(range));
      if (!step.drafts) continue;
      RETURN_IF_ERROR(Within("a draft's rows", range.rows, info_.draft_block, info_.draft_block));
    }
    if (!step.drafts) return absl::OkStatus();
    return Within("the count of drafts", step.rows.ranges.size(), 1, info_.max_drafts());
  }

 private:
  static absl::Status Within(std::string_view what, int64_t value, int64_t least, int64_t most) {
    if (value >= least && value <= most) return absl::OkStatus();
    return absl::InvalidArgumentError(
        absl::StrCat(what, " is ", value, "; it must be from ", least, " to ", most));
  }

  static absl::Status AllBelow(std::string_view what, std::span<const int> values, int end) {
    for (const int value : values) {
      if (value < 0 || value >= end) return Within(what, value, 0, end - 1);
    }
    return absl::OkStatus();
  }

  absl::Status CheckCopies(std::span<const SlotCopy> copies) const {
    for (const auto [from, to] : copies) {
      RETURN_IF_ERROR(AllBelow("a slot", std::array{from, to}, plan_.slots()));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<int> CountRows(const StepRows& rows) const {
    int count = 0;
    for (const StepRange& range : rows.ranges) {
      const int64_t positions = std::ssize(range.pages) / groups_.count() * kPageTokens;
      RETURN_IF_ERROR(Within("a range's rows", range.rows, 1, info_.max_rows - count));
      RETURN_IF_ERROR(Within("a position", range.first_position, 0, positions - range.rows));
      RETURN_IF_ERROR(Within("a range's held rows", range.held_rows, 0, range.rows));
      RETURN_IF_ERROR(Within("a slot", range.slot, 0, plan_.slots()));
      count += range.rows;
    }
    RETURN_IF_ERROR(Within("the count of rows", count, 1, info_.max_rows));
    return count;
  }

  absl::Status CheckPages(const StepRange& range) const {
    const size_t table_size = range.pages.size() / groups_.count();
    const int pages = plan_.blocks * (info_.block_tokens / kPageTokens);
    const int first_in_window = groups_.FirstInWindow(range.first_position) / kPageTokens;
    for (int group = 0; group < groups_.count(); ++group) {
      const auto table = std::span(range.pages).subspan(group * table_size, table_size);
      const int first = group < groups_.full ? 0 : first_in_window;
      RETURN_IF_ERROR(AllBelow("a page", table.subspan(first), pages));
    }
    return absl::OkStatus();
  }

  const MemoryPlan& plan_;
  const EngineInfo& info_;
  const CacheGroups& groups_;
};

}  // namespace

absl::Status CheckStep(const Step& step, const MemoryPlan& plan, const ModelSizes& sizes) {
  return StepChecker(plan, sizes).Check(step);
}

}  // namespace tandem
