#pragma once

#include <filesystem>
#include <memory>

#include "absl/status/statusor.h"
#include "router/sampling/policies.h"

namespace tandem {

namespace v1 {
class Sampling;
}

// The sampling defaults of a model folder's generation_config.json, if it has one.
absl::StatusOr<SamplingSettings> ReadCheckpointDefaults(const std::filesystem::path& folder);

bool SkipsCheckpointDefaults(const v1::Sampling& request);

// A request's field beats the checkpoint's, which beats the neutral value.
absl::StatusOr<std::unique_ptr<Sampler>> ResolveSampler(const v1::Sampling& request,
                                                        const SamplingSettings& checkpoint,
                                                        const SamplerSeed& seed, int vocab_size);

}  // namespace tandem
