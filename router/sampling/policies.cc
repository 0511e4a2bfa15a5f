#include "router/sampling/policies.h"

#include <algorithm>
#include <limits>
#include <numbers>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "proto/sampling/portable_math.h"
#include "proto/sampling/process_row.h"

namespace tandem {
namespace {

absl::Status Validate(const SamplingSettings& settings,
                      int vocab_size = std::numeric_limits<int>::max()) {
  const std::optional<std::string> problem = FindInvalidSetting(settings, vocab_size);
  return problem ? absl::InvalidArgumentError(*problem) : absl::OkStatus();
}

}  // namespace

absl::StatusOr<ProcessedRow> PolicySampler::ProcessLogits(std::span<const float> logits,
                                                          std::span<const TokenId> history,
                                                          std::span<const uint32_t> mask) const {
  PolicyState after = state_;
  after.Reset();
  after.set_mu(state_.mu());
  for (const TokenId token : history) after.Append(token);
  RowJob job = after.NextJob();
  job.mask = mask;

  RETURN_IF_ERROR(Validate(after.settings(), logits.size()));
  const auto outside = [&](SeenToken seen) {
    return seen.token < 0 || seen.token >= logits.size();
  };
  if (std::ranges::any_of(job.seen, outside) ||
      (!mask.empty() && mask.size() * 32 < logits.size())) {
    return absl::InvalidArgumentError(
        absl::StrCat("the history or the mask does not fit ", logits.size(), " logits"));
  }
  ProcessedRow row = ProcessRow(logits, job);
  if (row.fault != RowFault::kNone) return absl::FailedPreconditionError(Describe(row.fault));
  return row;
}

absl::Status PolicySampler::CommitToken(const Candidate& drawn, const ProcessedRow& row) {
  if (!row.CouldHaveGiven(drawn)) {
    return absl::InvalidArgumentError(
        absl::StrCat("token ", drawn.token, " is not among its row's kept tokens"));
  }
  state_.Commit(drawn, row);
  return absl::OkStatus();
}

absl::StatusOr<FilterSampler> FilterSampler::Create(SamplingSettings settings,
                                                    const SamplerSeed& seed,
                                                    bool uses_checkpoint_defaults) {
  if (settings.mirostat) return absl::InvalidArgumentError("mirostat needs a MirostatSampler");
  RETURN_IF_ERROR(Validate(settings));
  FilterSampler sampler(std::move(settings), seed);
  sampler.uses_checkpoint_defaults_ = uses_checkpoint_defaults;
  return sampler;
}

absl::StatusOr<MirostatSampler> MirostatSampler::Create(SamplingSettings settings,
                                                        const SamplerSeed& seed) {
  if (!settings.mirostat) settings.mirostat = MirostatSettings();
  RETURN_IF_ERROR(Validate(settings));
  return MirostatSampler(std::move(settings), seed);
}

absl::Status MirostatSampler::AcceptToken(TokenId token, double probability) {
  if (!(probability > 0 && probability <= 1)) {
    return absl::InvalidArgumentError(
        absl::StrCat("the probability is ", probability, "; it must be above 0 and at most 1"));
  }
  mutable_state().CommitWithSurprise(token, -portable::Log(probability) / std::numbers::ln2);
  return absl::OkStatus();
}

}  // namespace tandem
