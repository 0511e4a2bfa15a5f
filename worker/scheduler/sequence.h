#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/engine_info.h"
#include "proto/sampling/policy_state.h"
#include "tandem/v1/worker.pb.h"
#include "worker/scheduler/clock.h"
#include "worker/scheduler/expert_log.h"
#include "worker/scheduler/speculation/guess.h"

namespace tandem {

// A worker's copy of one request: its tokens, how far it may run ahead, and what each row of logits
// is for. The logits computed at position p - 1 make the row for position p.
class Sequence {
 public:
  static absl::StatusOr<std::unique_ptr<Sequence>> Open(const v1::OpenOrder& order,
                                                        const EngineInfo& engine, TimePoint now);
  absl::Status Apply(const v1::StepOrder& order, TimePoint now);

  TimePoint arrival() const { return arrival_; }
  const std::string& tenant() const { return tenant_; }
  const std::string& cache_scope() const { return cache_scope_; }
  // It had output when it was opened, so a client is waiting in the middle of a stream.
  bool is_replay() const { return is_replay_; }
  bool opened_alone() const { return alone_until_ > 0; }
  uint64_t suspect_group() const { return suspect_group_; }
  // Whether it may still share passes only with its group of suspects.
  bool alone() const { return std::max(next_row_, given_length_) - prompt_length_ < alone_until_; }
  // The prompt, the committed and the predicted output, and the winners that it ran ahead on.
  std::span<const TokenId> tokens() const { return tokens_; }
  // The position of the next row. No cached state may reach its logits.
  int next_row() const { return next_row_; }
  // How many positions may come from the prefix cache. The one before the next row must be computed
  // for its logits, and so must all whose experts are wanted.
  int reusable_length() const;
  // Null unless its router wants the experts that it chooses.
  ExpertLog* expert_log() { return expert_log_ ? &*expert_log_ : nullptr; }
  // Says that the next row is being drawn from, so that the next pass can take its winner unseen.
  // Take ends that.
  void ExpectWinner() { expects_winner_ = true; }
  bool expects_winner() const { return expects_winner_; }
  // The first row that no pass has computed logits for, if none are waiting.
  int next_planned_row() const { return next_row_ + (expects_winner_ ? 1 : 0); }
  // How many positions must be computed to give every row that is allowed now.
  int wanted_length() const;
  // It will give no more rows.
  bool finished() const { return stopped_ || next_row_ >= prompt_length_ + max_tokens_; }
  // It could go on, but has no credit.
  bool stalled(TimePoint now) const;

  bool IsPromptRow(int position) const { return position < prompt_length_; }
  // Whether the next row still lacks its mask.
  bool awaits_mask() const;
  // The jobs of the next rows, at most `rows`, as far as they can be made before any is processed.
  // With `through_draft` that includes rows which count only if the draft is right up to them.
  // Valid until the sequence changes.
  std::vector<RowJob> NextJobs(int rows, bool through_draft);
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
  // The token at a position from next_row() on, if it is given or in the draft.
  std::optional<TokenId> ExpectedToken(int position, bool through_draft) const;
  absl::Status Offer(const v1::Draft& draft);
  void CheckDraft(std::optional<TokenId> winner, v1::Row& wire);
  Sequence(const v1::OpenOrder& order, std::vector<TokenId> tokens, SamplingSettings settings,
           int vocab_size, TimePoint now);

  const TimePoint arrival_;
  const std::string tenant_;
  const std::string cache_scope_;
  const bool is_replay_;
  const uint32_t alone_until_;
  const uint64_t suspect_group_;
  const int vocab_size_;
  const int prompt_length_;
  const int given_length_;  // Of the prompt and the committed output.
  const int max_tokens_;
  const int candidates_;
  const bool masked_;
  const bool sampled_top_;
  const bool ranks_;
  std::optional<int> top_logprobs_;
  std::optional<ExpertLog> expert_log_;
  std::vector<TokenId> end_tokens_;
  std::vector<TokenId> tokens_;
  PolicyState policy_;  // Has seen the output before next_row_.
  int next_row_;
  int credit_ = 0;
  bool stopped_ = false;
  bool expects_winner_ = false;
  std::vector<std::vector<SeenToken>> seen_by_jobs_;  // What the last NextJobs point to.
  std::map<uint32_t, std::shared_ptr<const std::vector<uint32_t>>> masks_;  // By output index.

  const v1::Speculation speculation_;
  TimePoint last_order_;
  HitRates offered_rates_;
  Guess offered_;
  Guess own_guess_;
  std::vector<TokenId> verified_;  // The draft of the last pass.
  size_t next_verified_ = 0;
  bool draft_holds_ = false;
};

}  // namespace tandem
