#include "worker/sequence.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "proto/wire.h"

namespace tandem {
namespace {

constexpr uint64_t kMaxAgeMicros = uint64_t{1} << 50;  // Keeps the arrival time in range.

absl::Status CheckSizes(const v1::OpenOrder& order, const EngineInfo& engine) {
  const int64_t prompt = order.prompt_size();
  const int64_t longest = prompt + order.max_tokens();
  const int limit = std::min(engine.context_length, engine.cache_tokens);
  if (prompt == 0 || order.committed_size() > order.max_tokens() || longest > limit) {
    return absl::InvalidArgumentError(absl::StrCat(
        "a sequence of ", prompt, " prompt tokens and ", order.committed_size(), " to ",
        order.max_tokens(), " output tokens does not fit this worker's 1 to ", limit));
  }
  const bool bad_start =
      order.has_score_from() &&
      (order.score_from() < 1 || order.score_from() > prompt + order.committed_size());
  if (bad_start || order.top_logprobs() > kMaxTopLogprobs || order.candidates() < 1 ||
      order.candidates() > std::max(engine.vocab_size, kDefaultCandidates)) {
    return absl::InvalidArgumentError("score_from, top_logprobs or candidates is out of range");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Sequence>> Sequence::Open(const v1::OpenOrder& order,
                                                         const EngineInfo& engine) {
  RETURN_IF_ERROR(CheckSizes(order, engine));
  std::vector<TokenId> tokens(order.prompt().begin(), order.prompt().end());
  tokens.insert(tokens.end(), order.committed().begin(), order.committed().end());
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
      new Sequence(order, std::move(tokens), std::move(settings), engine.vocab_size));
  RETURN_IF_ERROR(sequence->Apply(order.step()));
  return sequence;
}

Sequence::Sequence(const v1::OpenOrder& order, std::vector<TokenId> tokens,
                   SamplingSettings settings, int vocab_size)
    : arrival_(Clock::now() -
               std::chrono::microseconds(std::min(order.age_micros(), kMaxAgeMicros))),
      vocab_size_(vocab_size),
      prompt_length_(order.prompt_size()),
      max_tokens_(order.max_tokens()),
      candidates_(order.candidates()),
      masked_(order.masked()),
      end_tokens_(order.end_tokens().begin(), order.end_tokens().end()),
      tokens_(std::move(tokens)),
      policy_(std::move(settings), std::span(tokens_).first(prompt_length_), order.seed(),
              order.choice()),
      next_row_(order.has_score_from() ? order.score_from() : tokens_.size()) {
  if (order.has_top_logprobs()) top_logprobs_ = order.top_logprobs();
  for (int position = prompt_length_; position < next_row_; ++position) {
    policy_.Append(tokens_[position]);
  }
  policy_.set_mu(order.mu());
}

absl::Status Sequence::Apply(const v1::StepOrder& order) {
  credit_ = std::max<int>(credit_, std::min<uint32_t>(order.credit(), max_tokens_));
  for (const v1::Mask& mask : order.masks()) {
    auto words = std::make_shared<const std::vector<uint32_t>>(MaskFromWire(mask.words()));
    if (words->size() != (vocab_size_ + 31) / 32) {
      return absl::InvalidArgumentError(
          absl::StrCat("a mask has ", mask.words().size(), " bytes for ", vocab_size_, " tokens"));
    }
    for (const uint32_t index : mask.indices()) masks_[index] = words;
  }
  return absl::OkStatus();
}

int Sequence::wanted_length() const {
  const int known = tokens_.size();
  return !stopped_ && known - prompt_length_ < credit_ ? known : known - 1;
}

bool Sequence::awaits_mask() const {
  return masked_ && !IsPromptRow(next_row_) && !masks_.contains(next_row_ - prompt_length_);
}

RowJob Sequence::Job(int position) const {
  RowJob job;
  if (!IsPromptRow(position)) {
    job = policy_.NextJob();
    job.candidates = candidates_;
    if (masked_) job.mask = *masks_.at(job.index);
  }
  if (position < tokens_.size()) job.given = tokens_[position];
  job.top_logprobs = top_logprobs_;
  return job;
}

v1::Row Sequence::Take(const ProcessedRow& row) {
  const int position = next_row_++;
  v1::Row wire = ToWire(row, position, policy_.mu());
  if (IsPromptRow(position)) return wire;

  const uint32_t index = position - prompt_length_;
  masks_.erase(index);
  if (position < tokens_.size()) {
    policy_.Commit(row.candidates[0], row);
  } else if (const std::optional<Candidate> winner = Draw(row, policy_.noise(), index)) {
    policy_.Commit(*winner, row);
    tokens_.push_back(winner->token);
    stopped_ = std::ranges::find(end_tokens_, winner->token) != end_tokens_.end();
  } else {
    stopped_ = true;  // The router cannot draw either, and will ask again for more candidates.
  }
  return wire;
}

}  // namespace tandem
