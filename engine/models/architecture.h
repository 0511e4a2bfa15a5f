#pragma once

#include <memory>
#include <span>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "engine/checkpoint/config.h"
#include "engine/models/model.h"

namespace tandem {

// What a model is loaded from, and onto.
struct ModelSource {
  const Config& config;
  WeightLoader& loader;
  Backend& backend;
  const Communicator& ranks;
};

// transformers lets any model's config turn the causal mask off.
inline absl::Status CheckIsCausal(const Config& config) {
  const Config text = config.Text();
  if (!text.Bool("is_causal", true)) text.Refuse("is_causal", "only causal attention is supported");
  return text.status();
}

// Makes a `Stack` from its family's config, and loads its weights.
template <class Stack, class FamilyConfig>
absl::StatusOr<std::unique_ptr<Model>> LoadStack(absl::StatusOr<FamilyConfig> config,
                                                 const ModelSource& source) {
  RETURN_IF_ERROR(config.status());
  RETURN_IF_ERROR(CheckIsCausal(source.config));
  auto model = std::make_unique<Stack>(*std::move(config));
  RETURN_IF_ERROR(model->Load(source));
  return model;
}

struct Architecture {
  std::string_view name;  // As in config.json's "architectures".
  std::string_view model_type;
  absl::StatusOr<std::unique_ptr<Model>> (*load)(const ModelSource& source);
};

// Each family's file lists its own.
std::span<const Architecture> DenseArchitectures();
std::span<const Architecture> LatentArchitectures();
std::span<const Architecture> DeltaArchitectures();
std::span<const Architecture> HyperArchitectures();

}  // namespace tandem
