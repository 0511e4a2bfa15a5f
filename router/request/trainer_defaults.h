#pragma once

namespace tandem {

// What HTTP replies hold unless a request says otherwise. vLLM sets these for a whole server, so
// its trainers do not ask for them.
struct TrainerDefaults {
  // The server is meant for a trainer that was written for vLLM, and so answers its probes.
  bool any() const { return sampled_logprobs || sampling_masks || routed_experts; }

  bool sampled_logprobs = false;  // --logprobs-mode processed_logprobs
  bool sampling_masks = false;    // --return-sampling-mask, for /inference/v1/generate
  bool routed_experts = false;    // --enable-return-routed-experts
};

}  // namespace tandem
