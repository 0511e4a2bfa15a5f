#include "worker/scheduler/sequence.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "proto/sampling/prefix_marks.h"
#include "proto/wire.h"

namespace tandem {
namespace {

constexpr uint64_t kMaxAgeMicros = uint64_t{1} << 50;  // Keeps the arrival time in range.
// A sequence that insists on drafts runs out of credit after every pass, though its client reads.
// It counts as stalled only after this long without an order.
constexpr std::chrono::seconds kLockStepPause(2);

// How likely a router's guess is to go on after so many right tokens, until its record is known.
float ClaimAfter(int64_t run) { return std::min(0.95F, (run + 0.2F) / (run + 3.0F)); }

absl::Status CheckSizes(const v1::OpenOrder& order, const EngineInfo& engine) {
  const int64_t prompt = order.prompt_size();
  const int64_t longest = prompt + order.max_tokens();
  const int limit = std::min(engine.context_length, engine.cache_tokens);
  const int64_t output = int64_t{order.committed_size()} + order.predicted_size();
  if (prompt == 0 || output > order.max_tokens() || longest > limit) {
    return absl::InvalidArgumentError(
        absl::StrCat("a sequence of ", prompt, " prompt tokens and ", output, " to ",
                     order.max_tokens(), " output tokens does not fit this worker's 1 to ", limit));
  }
  const bool bad_start =
      order.has_score_from() &&
      (order.score_from() < 1 || order.score_from() > prompt + order.committed_size());
  if (bad_start || order.top_logprobs() > kMaxTopLogprobs || order.candidates() < 1 ||
      order.candidates() > std::max(engine.vocab_size, kDefaultCandidates)) {
    return absl::InvalidArgumentError("score_from, top_logprobs or candidates is out of range");
  }
  if (order.experts_from() > prompt + order.committed_size()) {
    return absl::InvalidArgumentError("experts_from lies beyond the given tokens");
  }
  if (order.has_experts_from() && engine.experts.routed_layers.empty()) {
    return absl::InvalidArgumentError(
        absl::StrCat("routed experts were asked for, but ", engine.architecture, " has none"));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Sequence>> Sequence::Open(const v1::OpenOrder& order,
                                                         const EngineInfo& engine, TimePoint now) {
  RETURN_IF_ERROR(CheckSizes(order, engine));
  std::vector<TokenId> tokens(order.prompt().begin(), order.prompt().end());
  tokens.insert(tokens.end(), order.committed().begin(), order.committed().end());
  tokens.insert(tokens.end(), order.predicted().begin(), order.predicted().end());
  for (const TokenId token : tokens) {
    if (token >= 0 && token < engine.vocab_size) continue;
    return absl::InvalidArgumentError(absl::StrCat("token ", static_cast<uint32_t>(token),
                                                   " is outside the vocabulary of ",
                                                   engine.vocab_size));
  }
  SamplingSettings settings = FromWire(order.policy());
  if (const auto problem = FindInvalidSetting(settings, engine.vocab_size)) {
    return absl::InvalidArgumentError(*problem);
  }
  std::unique_ptr<Sequence> sequence(
      new Sequence(order, std::move(tokens), std::move(settings), engine.vocab_size, now));
  if (order.has_experts_from()) sequence->expert_log_.emplace(engine.experts, order.experts_from());
  RETURN_IF_ERROR(sequence->Apply(order.step(), now));
  return sequence;
}

Sequence::Sequence(const v1::OpenOrder& order, std::vector<TokenId> tokens,
                   SamplingSettings settings, int vocab_size, TimePoint now)
    : arrival_(now - std::chrono::microseconds(std::min(order.age_micros(), kMaxAgeMicros))),
      tenant_(order.tenant()),
      cache_scope_(CacheScope(order.tenant(), order.adapter_hash(), order.cache_salt())),
      is_replay_(order.committed_size() > 0),
      alone_until_(order.alone_until()),
      suspect_group_(order.suspect_group()),
      vocab_size_(vocab_size),
      prompt_length_(order.prompt_size()),
      given_length_(order.prompt_size() + order.committed_size()),
      max_tokens_(order.max_tokens()),
      candidates_(order.candidates()),
      masked_(order.masked()),
      sampled_top_(order.sampled_top()),
      ranks_(order.ranks()),
      end_tokens_(order.end_tokens().begin(), order.end_tokens().end()),
      tokens_(std::move(tokens)),
      policy_(std::move(settings), std::span(tokens_).first(prompt_length_), order.seed(),
              order.choice()),
      next_row_(order.has_score_from() ? order.score_from() : given_length_),
      speculation_(order.speculation()) {
  if (order.has_top_logprobs()) top_logprobs_ = order.top_logprobs();
  for (int position = prompt_length_; position < next_row_; ++position) {
    policy_.Append(tokens_[position]);
  }
  policy_.set_mu(order.mu());
}

absl::Status Sequence::Apply(const v1::StepOrder& order, TimePoint now) {
  last_order_ = now;
  credit_ = std::max<int>(credit_, std::min<uint32_t>(order.credit(), max_tokens_));
  for (const v1::Mask& mask : order.masks()) {
    auto words = std::make_shared<const std::vector<uint32_t>>(MaskFromWire(mask.words()));
    if (words->size() != (vocab_size_ + 31) / 32) {
      return absl::InvalidArgumentError(
          absl::StrCat("a mask has ", mask.words().size(), " bytes for ", vocab_size_, " tokens"));
    }
    for (const uint32_t index : mask.indices()) {
      if (index < max_tokens_) masks_[index] = words;
    }
  }
  return order.has_draft() ? Offer(order.draft()) : absl::OkStatus();
}

absl::Status Sequence::Offer(const v1::Draft& draft) {
  const auto& tokens = draft.tokens();
  if (std::ranges::any_of(tokens, [&](uint32_t token) { return token >= vocab_size_; })) {
    return absl::InvalidArgumentError("a draft has a token outside the vocabulary");
  }
  if (draft.first() > tokens_.size() - prompt_length_) return absl::OkStatus();
  const auto [ahead, known] =
      std::mismatch(tokens.begin(), tokens.end(), tokens_.begin() + prompt_length_ + draft.first(),
                    tokens_.end());
  // A draft that came late is of use only if it has matched all that was drawn meanwhile.
  if (known != tokens_.end()) return absl::OkStatus();
  offered_.Restart(offered_rates_);
  for (auto token = ahead; token != tokens.end(); ++token) {
    offered_.Add(*token, ClaimAfter(int64_t{draft.matched()} + (token - tokens.begin())));
  }
  return absl::OkStatus();
}

int Sequence::draft_room() const {
  if (speculation_ == v1::SPECULATION_UNSPECIFIED || next_row_ < tokens_.size()) return 0;
  if (expects_winner_) return 0;  // A draft must follow a token that the host knows.
  return std::max(0, prompt_length_ + max_tokens_ - next_row_ - 1);
}

RowJob Sequence::DraftJob() const {
  RowJob job = policy_.NextJob();
  if (const auto mask = masks_.find(job.index); mask != masks_.end()) job.mask = *mask->second;
  return job;
}

void Sequence::Verify(std::span<const TokenId> draft) {
  verified_.assign(draft.begin(), draft.end());
  next_verified_ = 0;
}

void Sequence::CheckDraft(std::optional<TokenId> winner, v1::Row& wire) {
  if (winner) {
    offered_.Follow(*winner);
    own_guess_.Follow(*winner);
  }
  draft_holds_ = false;
  if (next_verified_ == verified_.size()) return;
  if (next_verified_ == 0) wire.set_drafted(verified_.size());
  wire.set_draft(verified_[next_verified_]);
  draft_holds_ = verified_[next_verified_] == winner && !stopped_;
  ++next_verified_;
}

int Sequence::reusable_length() const {
  return expert_log_ ? std::min(next_row_ - 1, expert_log_->first_position()) : next_row_ - 1;
}

int Sequence::wanted_length() const {
  const int known = static_cast<int>(tokens_.size()) + (expects_winner_ ? 1 : 0);
  return !stopped_ && known - prompt_length_ < credit_ ? known : known - 1;
}

bool Sequence::stalled(TimePoint now) const {
  if (finished() || wanted_length() >= next_row_) return false;
  return speculation_ != v1::SPECULATION_ALWAYS || now - last_order_ > kLockStepPause;
}

bool Sequence::awaits_mask() const {
  return masked_ && !IsPromptRow(next_row_) && !masks_.contains(next_row_ - prompt_length_);
}

std::optional<TokenId> Sequence::ExpectedToken(int position, bool through_draft) const {
  if (position < tokens_.size()) return tokens_[position];
  const size_t in_draft = next_verified_ + (position - next_row_);
  if (!through_draft || in_draft >= verified_.size()) return std::nullopt;
  return verified_[in_draft];
}

std::vector<RowJob> Sequence::NextJobs(int rows, bool through_draft) {
  std::vector<RowJob> jobs;
  std::optional<PolicyState> penalized;  // The policy, had it seen the tokens before this row.
  seen_by_jobs_.clear();
  for (int position = next_row_; position < next_row_ + rows; ++position) {
    RowJob job;
    if (!IsPromptRow(position)) {
      job = policy_.NextJob();
      job.index = position - prompt_length_;
      job.candidates = candidates_;
      if (masked_ && !masks_.contains(job.index)) break;
      if (masked_) job.mask = *masks_.at(job.index);
    }
    if (position > std::max(next_row_, prompt_length_)) {
      // Mirostat's cutoff follows from the whole row before, and not just from its token.
      const std::optional<TokenId> before = ExpectedToken(position - 1, through_draft);
      if (!before || policy_.settings().mirostat) break;
      if (policy_.penalizes()) {
        if (!penalized) penalized = policy_;
        penalized->Append(*before);
        const std::span<const SeenToken> seen = penalized->NextJob().seen;
        job.seen = seen_by_jobs_.emplace_back(seen.begin(), seen.end());
      }
    }
    if (position < given_length_) job.given = tokens_[position];
    job.top_logprobs = top_logprobs_;
    job.sampled_top = sampled_top_;
    job.ranks = ranks_;
    jobs.push_back(job);
  }
  return jobs;
}

v1::Row Sequence::Take(const ProcessedRow& row) {
  const int position = next_row_++;
  expects_winner_ = false;
  v1::Row wire = ToWire(row, position, policy_.mu());
  if (expert_log_) expert_log_->Take(position, *wire.mutable_experts());
  if (IsPromptRow(position)) return wire;

  const uint32_t index = position - prompt_length_;
  masks_.erase(index);
  if (position < tokens_.size()) {
    // If a predicted token is not this one, the router opens the sequence anew.
    policy_.Commit(row.candidates[0], row);
  } else if (const std::optional<Candidate> winner = Draw(row, policy_.noise(), index)) {
    policy_.Commit(*winner, row);
    tokens_.push_back(winner->token);
    stopped_ = std::ranges::find(end_tokens_, winner->token) != end_tokens_.end();
    CheckDraft(winner->token, wire);
  } else {
    stopped_ = true;  // The router cannot draw either, and will ask again for more candidates.
    CheckDraft(std::nullopt, wire);
  }
  return wire;
}

}  // namespace tandem
