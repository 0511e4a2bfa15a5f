#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "engine/models/dense_config.h"
#include "engine/models/model.h"

namespace tandem {

// The pre-norm decoder of Llama, Mistral, Qwen2 and Qwen3.
absl::StatusOr<std::unique_ptr<Model>> LoadDenseModel(const DenseConfig& config,
                                                      WeightLoader& loader, const Backend& backend,
                                                      const Communicator& ranks);

}  // namespace tandem
