#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "engine/engine.h"
#include "engine/models/model.h"

namespace tandem {

struct EngineLimits {
  int context_length = 0;  // 0 is the model's own.
  int cache_tokens = 0;    // 0 is sixteen contexts or half the free memory, whichever is less.
  int max_batch_tokens = 512;
  bool fill_memory = false;  // Makes a cache_tokens of 0 mean all the free memory, as on a GPU.
};

// The engine of a model whose sequences carry nothing but pages. `model` lives in `backend`.
absl::StatusOr<std::unique_ptr<Engine>> NewPagedEngine(std::string architecture,
                                                       std::shared_ptr<Backend> backend,
                                                       std::shared_ptr<Communicator> ranks,
                                                       std::unique_ptr<Model> model,
                                                       const EngineLimits& limits);

}  // namespace tandem
