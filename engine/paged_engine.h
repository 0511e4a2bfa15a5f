#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "engine/engine.h"
#include "engine/memory_plan.h"
#include "engine/models/model.h"

namespace tandem {

// The engine of a model whose sequences carry pages and perhaps a slot of fixed state. `model`
// lives in `backend`.
absl::StatusOr<std::unique_ptr<Engine>> NewPagedEngine(std::string architecture,
                                                       std::shared_ptr<Backend> backend,
                                                       std::shared_ptr<Communicator> ranks,
                                                       std::shared_ptr<const Model> model,
                                                       const EngineLimits& limits);

}  // namespace tandem
