#include "router/sampling/resolve_sampler.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "tandem/v1/inference.pb.h"

namespace tandem {
namespace {

void OverridePenalties(const v1::Sampling& request, Penalties& penalties) {
  if (request.has_repeat_penalty()) {
    penalties.repeat = request.repeat_penalty();
    penalties.include_prompt = false;
  }
  if (request.has_penalize_prompt()) penalties.include_prompt = request.penalize_prompt();
  if (request.has_repeat_last_n()) penalties.last_n = request.repeat_last_n();
  if (request.has_frequency_penalty()) penalties.frequency = request.frequency_penalty();
  if (request.has_presence_penalty()) penalties.presence = request.presence_penalty();
}

}  // namespace

bool SkipsCheckpointDefaults(const v1::Sampling& request) {
  return request.has_checkpoint_defaults() && !request.checkpoint_defaults();
}

absl::StatusOr<std::unique_ptr<Sampler>> ResolveSampler(const v1::Sampling& request,
                                                        const SamplingSettings& checkpoint,
                                                        const SamplerSeed& seed, int vocab_size) {
  const bool use_defaults = !request.has_mirostat() && !SkipsCheckpointDefaults(request);
  SamplingSettings settings = use_defaults ? checkpoint : SamplingSettings();
  if (request.has_temperature()) settings.temperature = request.temperature();
  if (request.has_top_k()) settings.top_k = request.top_k();
  if (request.has_top_p()) settings.top_p = request.top_p();
  if (request.has_min_p()) settings.min_p = request.min_p();
  OverridePenalties(request, settings.penalties);
  for (const auto& [token, bias] : request.logit_bias()) {
    settings.logit_bias.push_back({static_cast<TokenId>(token), bias});
  }
  if (request.has_mirostat()) {
    settings.mirostat = MirostatSettings();
    if (request.mirostat().has_tau()) settings.mirostat->tau = request.mirostat().tau();
    if (request.mirostat().has_eta()) settings.mirostat->eta = request.mirostat().eta();
  }
  if (const auto problem = FindInvalidSetting(settings, vocab_size)) {
    return absl::InvalidArgumentError(*problem);
  }

  if (request.has_mirostat()) {
    ASSIGN_OR_RETURN(MirostatSampler sampler, MirostatSampler::Create(std::move(settings), seed));
    return std::make_unique<MirostatSampler>(std::move(sampler));
  }
  ASSIGN_OR_RETURN(FilterSampler sampler,
                   FilterSampler::Create(std::move(settings), seed, use_defaults));
  return std::make_unique<FilterSampler>(std::move(sampler));
}

}  // namespace tandem
