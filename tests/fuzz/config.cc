// config.json as a worker plans and loads it, and generation_config.json as a router reads it.

#include "engine/load.h"
#include "kernels/cpu/cpu_backend.h"
#include "router/sampling/resolve_sampler.h"
#include "tests/fuzz/fuzz.h"

namespace tandem {

void Fuzz(std::string_view input) {
  Scratch().Write("config.json", input);
  Scratch().Write("generation_config.json", input);
  std::ignore = ReadCheckpointDefaults(Scratch().path());
  std::ignore = ModelIdentity::Of(Scratch().path());
  const std::shared_ptr<Backend> backend = NewCpuBackend(Precision::kBFloat16, 1);
  const LoadOptions options = {.limits = {.cache_tokens = 256, .max_batch_tokens = 4},
                               .synthetic_weights = true};
  const auto plan = PlanModel(Scratch().path(), *backend, options, 1 + input.size() % 2);
  if (plan.ok() && plan->weights.bytes < 1 << 20) {
    std::ignore = LoadEngine(Scratch().path(), backend, options);
  }
}

}  // namespace tandem
