#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "router/sampling/checkpoint_defaults.h"
#include "router/sampling/policies.h"

namespace tandem {

namespace v1 {
class Sampling;
}

// Whether the request sets checkpoint_defaults to false.
bool SkipsCheckpointDefaults(const v1::Sampling& request);

// A request's field beats the checkpoint's, which beats the neutral value.
absl::StatusOr<std::unique_ptr<Sampler>> ResolveSampler(const v1::Sampling& request,
                                                        const SamplingSettings& checkpoint,
                                                        const SamplerSeed& seed, int vocab_size);

}  // namespace tandem
