#include "router/request/generation.h"

#include <algorithm>
#include <bit>
#include <climits>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "proto/wire.h"
#include "router/request/drafting/ngram_drafter.h"

namespace tandem {
namespace {

// How far a worker may run ahead of the commits. Credit is renewed at half of it, so a round trip
// stays off the critical path and most steps need no message from the router.
constexpr int kRunAhead = 64;
constexpr size_t kMaxBacklogBytes = 64 << 10;
// Keeps a response under 1 MiB with 20 alternatives for each.
constexpr int kMaxScoresInResponse = 32;

absl::Status BadRow(std::string_view what) {
  return absl::InternalError(absl::StrCat("a worker sent a row with ", what));
}

}  // namespace

Generation::Generation(Job job, const ServedModel& model, ResponseSink& sink)
    : job_(std::move(job)),
      model_(model),
      sink_(sink),
      response_(std::move(job_.first_response)),
      next_scored_(job_.first_scored) {
  const int64_t top_k = job_.sampler->state().settings().top_k;
  if (job_.readouts.wants_masks() && top_k > candidates_) {
    candidates_ = std::min<int64_t>({top_k, Readouts::kMaxSamplingMask, model_.vocab_size});
  }
}

bool Generation::client_is_behind() const { return sink_.backlog() > kMaxBacklogBytes; }

bool Generation::short_of_credit() const {
  return credit_ < limit_ && credit_ - output_length() <= kRunAhead / 2;
}

v1::Usage Generation::usage() const {
  v1::Usage usage;
  usage.set_prompt_tokens(prompt_length());
  usage.set_completion_tokens(output().size());
  usage.set_cached_tokens(cached_tokens_.value_or(0));
  usage.set_drafted_tokens(drafted_);
  usage.set_accepted_tokens(accepted_);
  usage.set_migrations(migrations_);
  return usage;
}

const PolicyState& Generation::next_state() const {
  return job_.rescoring ? *job_.rescoring : job_.sampler->state();
}

int Generation::NextRow() const { return next_scored_ + next_state().output().size(); }

absl::Status Generation::CheckFits(const v1::ReplicaInfo& replica, int output_length) const {
  const int64_t needed = std::max<int64_t>(output_length, job_.max_tokens == 0 ? 0 : 1);
  if (prompt_length() + needed <= replica.context_length()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "prompt has ", prompt_length(), " tokens",
      prompt_length() > replica.context_length() ? "" : " and leaves no room for the output",
      "; the context is ", replica.context_length(), " (see --context and --cache-tokens)"));
}

void Generation::EnterClass(const std::string& fingerprint) {
  if (fingerprint == fingerprint_) return;
  if (has_rows_in_class_ && std::ranges::count(earlier_fingerprints_, fingerprint_) == 0) {
    earlier_fingerprints_.push_back(fingerprint_);
  }
  has_rows_in_class_ = false;
  fingerprint_ = fingerprint;
  response_.set_fingerprint(fingerprint);
  response_.mutable_earlier_fingerprints()->Assign(earlier_fingerprints_.begin(),
                                                   earlier_fingerprints_.end());
}

std::optional<v1::OpenOrder> Generation::Open(const v1::ReplicaInfo& replica,
                                              const std::string& fingerprint) {
  EnterClass(fingerprint);
  const int64_t room = std::min<int64_t>(replica.context_length(), INT_MAX) - prompt_length();
  limit_ = job_.max_tokens ? std::min<int64_t>(room, *job_.max_tokens) : room;
  FinishIfNothingIsLeft();
  if (finished_) return std::nullopt;

  v1::OpenOrder order = Opening(job_.prompt, output(), next_state());
  order.set_max_tokens(limit_);
  const std::vector<TokenId>& end_tokens = job_.completion.end_tokens();
  order.mutable_end_tokens()->Add(end_tokens.begin(), end_tokens.end());
  if (NextRow() < prompt_length() + output().size()) order.set_score_from(NextRow());
  if (job_.top_logprobs) order.set_top_logprobs(*job_.top_logprobs);
  job_.readouts.AddTo(order);
  order.set_candidates(candidates_);
  order.set_masked(job_.constrained != nullptr);
  if (job_.speculation == v1::SPECULATION_ALWAYS && job_.drafts.empty() &&
      replica.draft_block() == 0) {
    job_.drafts.Add(std::make_shared<NgramDrafter>(job_.prompt));
  }
  order.set_speculation(job_.speculation);
  job_.drafts.Restart();
  credit_ = 0;
  mask_sent_ = false;
  *order.mutable_step() = NextStep().value_or(v1::StepOrder());
  order.mutable_step()->MergeFrom(job_.rescoring_masks);
  job_.prediction.AddTo(order, job_.constrained.get());
  return order;
}

// A request that always speculates gets credit for one pass at a time, together with its draft.
int Generation::WantedCredit() const {
  const int length = output().size();
  if (client_is_behind()) return credit_;
  if (job_.speculation == v1::SPECULATION_ALWAYS && !job_.drafts.empty()) {
    const bool waits = job_.drafts.worth_waiting() || (job_.constrained && mask_.empty());
    return waits ? credit_ : std::min(limit_, length + 1);
  }
  return short_of_credit() ? std::min(limit_, length + kRunAhead) : credit_;
}

std::optional<v1::StepOrder> Generation::NextStep() {
  const int length = output().size();
  std::optional<v1::Draft> draft;
  if (!job_.drafts.empty() && (!job_.constrained || !mask_.empty())) {
    draft = job_.drafts.Next(*job_.sampler, job_.constrained.get(), limit_);
  }
  const int credit = WantedCredit();
  const bool send_mask = !mask_.empty() && !mask_sent_;
  if (credit <= credit_ && !send_mask && !draft) return std::nullopt;
  v1::StepOrder step;
  credit_ = std::max(credit_, credit);
  step.set_credit(credit_);
  if (draft) *step.mutable_draft() = *std::move(draft);
  if (send_mask) {
    v1::Mask& mask = *step.add_masks();
    mask.add_indices(length);
    mask.set_words(MaskToWire(mask_));
    mask_sent_ = true;
  }
  return step;
}

absl::Status Generation::ComputeMask() {
  if (!masked() || !mask_.empty() || job_.prediction.covers(output_length()))
    return absl::OkStatus();
  std::vector<uint32_t> mask = job_.constrained->NextMask();
  RETURN_IF_ERROR(job_.constrained->status());
  if (std::ranges::count(mask, 0U) == std::ssize(mask)) {
    return absl::InvalidArgumentError(
        absl::StrCat("no token is allowed after ", output_length(),
                     " tokens of output: the constraint, bad_words, allowed_token_ids and "
                     "min_tokens together leave none"));
  }
  mask_ = std::move(mask);
  return absl::OkStatus();
}

absl::StatusOr<bool> Generation::Consume(const v1::Report& report) {
  if (!cached_tokens_) cached_tokens_ = std::min<uint32_t>(report.cached_tokens(), prompt_length());
  for (const v1::Row& wire : report.rows()) {
    ASSIGN_OR_RETURN(const ProcessedRow row, Check(wire));
    has_rows_in_class_ = true;
    if (next_scored_ < prompt_length()) {
      RETURN_IF_ERROR(ScorePrompt(row, wire));
    } else if (job_.rescoring) {
      RETURN_IF_ERROR(Rescore(row));
    } else {
      ASSIGN_OR_RETURN(const bool in_step, Commit(row, wire));
      if (!in_step || finished_) return in_step;
    }
    if (finished_) return true;
  }
  if (report.has_failure()) {
    const auto code = static_cast<absl::StatusCode>(report.failure().code());
    return absl::Status(code == absl::StatusCode::kOk ? absl::StatusCode::kInternal : code,
                        report.failure().message());
  }
  return !report.dropped();
}

absl::StatusOr<ProcessedRow> Generation::Check(const v1::Row& wire) const {
  if (wire.position() != NextRow()) return BadRow("the wrong position");
  if (wire.candidates().empty()) return BadRow("no candidates");
  const auto unknown = [&](const v1::RowToken& token) { return token.id() >= model_.vocab_size; };
  if (std::ranges::any_of(wire.candidates(), unknown) || std::ranges::any_of(wire.top(), unknown)) {
    return BadRow("a token outside the vocabulary");
  }
  if (std::bit_cast<uint64_t>(wire.mu()) != std::bit_cast<uint64_t>(next_state().mu())) {
    return BadRow("another mu than the router's");
  }
  // A row for a token that is known already, in the prompt or resumed, must score that token.
  const int index = NextRow() - prompt_length();
  if (index < output_length()) {
    const TokenId known = index < 0 ? job_.prompt[NextRow()] : output()[index];
    if (wire.candidates(0).id() != known) return BadRow("the score of another token");
  }
  return FromWire(wire);
}

absl::Status Generation::ScorePrompt(const ProcessedRow& row, const v1::Row& wire) {
  RETURN_IF_ERROR(TakeExperts(wire));
  Describe(row.candidates[0], row, *response_.add_prompt_logprobs());
  ++next_scored_;
  if (response_.prompt_logprobs_size() == kMaxScoresInResponse) Emit();
  FinishIfNothingIsLeft();
  return absl::OkStatus();
}

absl::Status Generation::Rescore(const ProcessedRow& row) {
  PolicyState& state = *job_.rescoring;
  if (!row.CouldHaveGiven(row.candidates[0])) {
    return absl::InvalidArgumentError(absl::StrCat("resume_tokens[", state.output().size(),
                                                   "] cannot have been drawn for this request"));
  }
  state.Commit(row.candidates[0], row);
  if (state.output().size() == output().size()) {
    job_.sampler->RestoreMu(state.mu());
    job_.rescoring.reset();
    job_.rescoring_masks.Clear();
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> Generation::Commit(const ProcessedRow& row, const v1::Row& wire) {
  const int index = output_length();
  const bool is_predicted = job_.prediction.covers(index);
  if (job_.constrained && !mask_sent_ && !is_predicted) return BadRow("no mask");
  const std::optional<Candidate> drawn = job_.sampler->SampleProcessed(row);
  // The winner may be among the tokens that were left out, and a sampling mask needs them all.
  // Then the row is asked for again.
  const bool lacks_mask = job_.readouts.wants_masks() && row.bound != kMinusInfinity;
  if (!drawn || lacks_mask) {
    RETURN_IF_ERROR(AskForMoreCandidates(lacks_mask));
    return false;
  }
  RETURN_IF_ERROR(TakeExperts(wire));
  if (const absl::Status status = job_.sampler->CommitToken(*drawn, row); !status.ok()) {
    if (masked() && !job_.constrained->status().ok()) return job_.constrained->status();
    return BadRow(absl::StrCat("a bad winner: ", status.message()));
  }
  drafted_ += wire.drafted();
  if (wire.has_draft() && wire.draft() == drawn->token) {
    ++accepted_;
    job_.drafts.CountAccepted();
  }
  const bool as_predicted = is_predicted && job_.prediction.Follow(index, drawn->token);
  drafted_ += is_predicted ? 1 : 0;
  accepted_ += as_predicted ? 1 : 0;
  mask_.clear();
  mask_sent_ = false;

  v1::Token& token = *response_.add_tokens();
  Describe(*drawn, row, token);
  if (job_.top_logprobs) token.set_sampled_logprob(drawn->z - row.lse);
  if (job_.readouts.wants_masks()) Readouts::AddMask(row, token);
  const absl::Status fits_schemas = job_.completion.Add(
      drawn->token, {job_.sampler->grammar_is_complete(), output().size() == limit_}, response_);
  Emit();
  RETURN_IF_ERROR(fits_schemas);
  if (is_predicted && (!as_predicted || job_.prediction.has_more_after(index + 1))) return false;
  // The worker has gone on with the first candidate.
  return drawn->token == row.candidates[0].token;
}

absl::Status Generation::AskForMoreCandidates(bool for_mask) {
  if (candidates_ >= model_.vocab_size) return BadRow("no winner among all tokens");
  if (for_mask && candidates_ >= Readouts::kMaxSamplingMask) {
    return absl::InvalidArgumentError(
        absl::StrCat("logprobs.sampling_masks allows ", Readouts::kMaxSamplingMask,
                     " ids for a token, and more could be drawn after ", output_length(),
                     " tokens of output; set top_k to fewer"));
  }
  candidates_ = std::min(4 * candidates_, model_.vocab_size);
  if (for_mask) candidates_ = std::min(candidates_, Readouts::kMaxSamplingMask);
  return absl::OkStatus();
}

absl::Status Generation::TakeExperts(const v1::Row& wire) {
  return job_.readouts.TakeExperts(wire, response_, [this] { Emit(); });
}

void Generation::Describe(const Candidate& candidate, const ProcessedRow& row,
                          v1::Token& token) const {
  token.set_id(candidate.token);
  if (!job_.top_logprobs) return;
  token.set_logprob(candidate.logprob);
  if (candidate.token == row.candidates[0].token) token.set_rank(row.rank);
  token.set_piece(model_.tokenizer->Piece(candidate.token));
  for (const auto [id, logprob] : row.top) {
    v1::Alternative& alternative = *token.add_top();
    alternative.set_id(id);
    alternative.set_logprob(logprob);
    alternative.set_piece(model_.tokenizer->Piece(id));
  }
}

// For an output that is whole without one more token: it was only scored, or resumed at its end.
void Generation::FinishIfNothingIsLeft() {
  if (response_.finish_reason() == v1::FINISH_REASON_UNSPECIFIED) {
    if (next_scored_ < prompt_length() || output().size() < limit_) return;
    response_.set_finish_reason(v1::FINISH_REASON_LENGTH);
  }
  Emit();
}

void Generation::Emit() {
  if (response_.finish_reason() != v1::FINISH_REASON_UNSPECIFIED) {
    finished_ = true;
    *response_.mutable_usage() = usage();
  }
  sink_.OnResponse(std::exchange(response_, {}));
}

}  // namespace tandem
