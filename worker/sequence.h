#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/engine.h"
#include "proto/contract/policy_state.h"
#include "tandem/v1/worker.pb.h"

namespace tandem {

// A worker's copy of one request: its tokens, how far it may run ahead, and what each row of logits
// is for. The logits computed at position p - 1 make the row for position p.
class Sequence {
 public:
  using Clock = std::chrono::steady_clock;

  static absl::StatusOr<std::unique_ptr<Sequence>> Open(const v1::OpenOrder& order,
                                                        const EngineInfo& engine);
  absl::Status Apply(const v1::StepOrder& order);

  Clock::time_point arrival() const { return arrival_; }
  // The prompt, the committed output, and the winners that the worker ran ahead on.
  std::span<const TokenId> tokens() const { return tokens_; }
  // The position of the next row. No cached state may reach its logits.
  int next_row() const { return next_row_; }
  // How many positions must be computed to give every row that is allowed now.
  int wanted_length() const;
  // It will give no more rows.
  bool finished() const { return stopped_ || next_row_ >= prompt_length_ + max_tokens_; }
  // It could go on, but has no credit.
  bool stalled() const { return !finished() && wanted_length() < next_row_; }

  // Rows for the prompt do not depend on each other, so their jobs can be made ahead.
  bool IsPromptRow(int position) const { return position < prompt_length_; }
  // Whether the next row still lacks its mask.
  bool awaits_mask() const;
  // For the next row or a later prompt row. Valid until that row is taken.
  RowJob Job(int position) const;
  // Takes the result of the next row, runs ahead on its winner, and returns it for the router.
  v1::Row Take(const ProcessedRow& row);

 private:
  Sequence(const v1::OpenOrder& order, std::vector<TokenId> tokens, SamplingSettings settings,
           int vocab_size);

  const Clock::time_point arrival_;
  const int vocab_size_;
  const int prompt_length_;
  const int max_tokens_;
  const int candidates_;
  const bool masked_;
  std::optional<int> top_logprobs_;
  std::vector<TokenId> end_tokens_;
  std::vector<TokenId> tokens_;
  PolicyState policy_;  // Has seen the output before next_row_.
  int next_row_;
  int credit_ = 0;
  bool stopped_ = false;
  std::map<uint32_t, std::shared_ptr<const std::vector<uint32_t>>> masks_;  // By output index.
};

}  // namespace tandem
