#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "engine/engine.h"
#include "engine/paged_engine.h"

namespace tandem {

struct LoadOptions {
  EngineLimits limits;
  std::optional<DType> matrix_type;  // Unset keeps each matrix as it is stored.
  std::shared_ptr<Communicator> ranks = std::make_shared<Communicator>();
};

struct LoadedEngine {
  std::unique_ptr<Engine> engine;
  // Engines with equal names give equal bits. It holds the backend's class, the number of ranks and
  // a hash of the config, the weights and the logits of a fixed probe.
  std::string numeric_class;
};

// Loads a Hugging Face model folder onto `backend`.
absl::StatusOr<LoadedEngine> LoadEngine(const std::filesystem::path& folder,
                                        const std::shared_ptr<Backend>& backend,
                                        const LoadOptions& options = {});

}  // namespace tandem
