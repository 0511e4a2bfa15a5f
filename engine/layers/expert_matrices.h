#pragma once

#include <memory>
#include <string>

#include "engine/checkpoint/weight_loader.h"
#include "engine/layers/experts_config.h"
#include "engine/parallel/communicator.h"

namespace tandem {

// This rank's rows of every routed expert's matrices. A checkpoint may store those for each expert,
// or stacked, or stacked and transposed.
struct ExpertMatrices {
  // `name` is the module that holds the experts.
  static absl::StatusOr<ExpertMatrices> Load(WeightLoader& loader, const Communicator& ranks,
                                             const std::string& name, const ExpertsConfig& config);

  std::unique_ptr<Matrix> gate_up;
  std::unique_ptr<Matrix> down;
  Vector gate_up_biases;  // As ExpertWeights::biases.
  Vector down_biases;
};

}  // namespace tandem
