// A GGUF file, as a router and a worker read it.

#include "engine/load.h"
#include "kernels/cpu/cpu_backend.h"
#include "tests/fuzz/fuzz.h"

namespace tandem {

void Fuzz(std::string_view input) {
  Scratch().Write("model.gguf", input);
  const std::filesystem::path file = Scratch().path() / "model.gguf";
  if (const auto model = ServedModel::Load(file, {.name = "m"}); model.ok()) {
    std::ignore = model->tokenizer->EncodeText("a b\u00e9<s>  1");
  }
  std::ignore = ModelIdentity::Of(file);
  const std::shared_ptr<Backend> backend = NewCpuBackend(Precision::kBFloat16, 1);
  std::ignore = PlanModel(file, *backend, {.synthetic_weights = true}, 1 + input.size() % 2);
  const auto plan = PlanModel(file, *backend, {}, 1);
  if (plan.ok() && plan->weights.bytes < 1 << 20) std::ignore = LoadWeights(file, *backend, {});
}

}  // namespace tandem
