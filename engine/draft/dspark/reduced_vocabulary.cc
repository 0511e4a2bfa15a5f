#include "engine/draft/dspark/reduced_vocabulary.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "proto/sampling/process_row.h"

namespace tandem {
namespace {

// Noise is dear, and a token this far below the best seldom wins. A draft may be wrong.
constexpr float kLowestOffered = -8;

// Offers tokens under the target's ids, which index the noise.
class RenamingScanner : public RowScanner {
 public:
  explicit RenamingScanner(std::span<const TokenId> names) : names_(names) {}

  TokenId Find(std::span<const float> x, float value) const override {
    return names_[RowScanner::Find(x, value)];
  }

  void OfferFrom(std::span<const float> z, TokenId first, float floor, const RowJob& /*job*/,
                 CandidateList& list) const override {
    floor = std::max(floor, kLowestOffered);
    for (size_t i = first; i < z.size(); ++i) {
      if (z[i] >= floor) list.Offer(names_[i], z[i]);
    }
  }

 private:
  std::span<const TokenId> names_;
};

}  // namespace

absl::StatusOr<ReducedVocabulary> ReducedVocabulary::Load(WeightLoader& loader, int size,
                                                          int target_size) {
  ASSIGN_OR_RETURN(const std::vector<float> offsets,
                   loader.ReadIndices("d2t", {size}, target_size - size + 1));
  ReducedVocabulary vocabulary;
  vocabulary.from_target_.resize(target_size, -1);
  for (int i = 0; i < size; ++i) {
    vocabulary.to_target_.push_back(i + static_cast<int>(offsets[i]));
    vocabulary.from_target_[vocabulary.to_target_[i]] = i;
  }
  return vocabulary;
}

std::optional<TokenId> ReducedVocabulary::Draw(std::span<const float> logits,
                                               const RowJob& job) const {
  const auto rename = [&](auto entries) {
    std::erase_if(entries, [&](const auto& entry) { return from_target_[entry.token] < 0; });
    for (auto& entry : entries) entry.token = from_target_[entry.token];
    return entries;
  };
  SamplingSettings settings = *job.settings;
  settings.logit_bias = rename(std::move(settings.logit_bias));
  const std::vector seen = rename(std::vector(job.seen.begin(), job.seen.end()));
  std::vector<uint32_t> mask(job.mask.empty() ? 0 : (logits.size() + 31) / 32);
  for (size_t i = 0; !mask.empty() && i < logits.size(); ++i) {
    mask[i / 32] |= (job.mask[to_target_[i] / 32] >> to_target_[i] % 32 & 1) << i % 32;
  }
  RowJob renamed = job;
  renamed.settings = &settings;
  renamed.seen = seen;
  renamed.mask = mask;
  const ProcessedRow row = ProcessRow(logits, renamed, RenamingScanner(to_target_));
  return row.candidates.empty() ? std::nullopt : std::optional(row.candidates[0].token);
}

}  // namespace tandem
