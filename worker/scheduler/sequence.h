#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/engine.h"
#include "proto/sampling/policy_state.h"
#include "tandem/v1/worker.pb.h"
#include "worker/scheduler/speculation/guess.h"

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
  const std::string& tenant() const { return tenant_; }
  // It had output when it was opened, so a client is waiting in the middle of a stream.
  bool is_replay() const { return is_replay_; }
  bool opened_alone() const { return alone_until_ > 0; }
  uint64_t suspect_group() const { return suspect_group_; }
  // Whether it may still share passes only with its group of suspects.
  bool alone() const { return tokens_.size() - prompt_length_ < alone_until_; }
  // The prompt, the committed output, and the winners that the worker ran ahead on.
  std::span<const TokenId> tokens() const { return tokens_; }
  // The position of the next row. No cached state may reach its logits.
  int next_row() const { return next_row_; }
  // How many positions must be computed to give every row that is allowed now.
  int wanted_length() const;
  // It will give no more rows.
  bool finished() const { return stopped_ || next_row_ >= prompt_length_ + max_tokens_; }
  // It could go on, but has no credit.
  bool stalled() const;

  // Rows for the prompt do not depend on each other, so their jobs can be made ahead.
  bool IsPromptRow(int position) const { return position < prompt_length_; }
  // Whether the next row still lacks its mask.
  bool awaits_mask() const;
  // For the next row or a later prompt row. Valid until that row is taken.
  RowJob Job(int position) const;
  // Takes the result of the next row, runs ahead on its winner, and returns it for the router.
  v1::Row Take(const ProcessedRow& row);

  bool masked() const { return masked_; }
  v1::Speculation speculation() const { return speculation_; }
  // The most draft tokens that could follow its last token now.
  int draft_room() const;
  // What its router expects, and what the engine's drafter does.
  const Guess& offered() const { return offered_; }
  const Guess& own_guess() const { return own_guess_; }
  Guess& own_guess() { return own_guess_; }
  // The job of the next row, as far as it is known.
  RowJob DraftJob() const;
  // Says that the next row is followed by a row for each of these tokens.
  void Verify(std::span<const TokenId> draft);
  // Whether the last row's winner was the draft's token, so that the row after it counts.
  bool draft_holds() const { return draft_holds_; }

 private:
  absl::Status Offer(const v1::Draft& draft);
  void CheckDraft(std::optional<TokenId> winner, v1::Row& wire);
  Sequence(const v1::OpenOrder& order, std::vector<TokenId> tokens, SamplingSettings settings,
           int vocab_size);

  const Clock::time_point arrival_;
  const std::string tenant_;
  const bool is_replay_;
  const uint32_t alone_until_;
  const uint64_t suspect_group_;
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

  const v1::Speculation speculation_;
  Clock::time_point last_order_;
  HitRates offered_rates_;
  Guess offered_;
  Guess own_guess_;
  std::vector<TokenId> verified_;  // The draft of the last pass.
  size_t next_verified_ = 0;
  bool draft_holds_ = false;
};

}  // namespace tandem
