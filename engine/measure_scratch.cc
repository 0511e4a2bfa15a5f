#include "engine/measure_scratch.h"

#include <array>
#include <climits>
#include <vector>

#include "absl/status/status_macros.h"
#include "kernels/idle_backend.h"

namespace tandem {

absl::StatusOr<int> MeasureScratch(const LoadedModel& model) {
  IdleBackend backend;
  Communicator alone;
  float nowhere = 0;  // Every address is counted from here, and none is followed.
  auto* bytes = reinterpret_cast<std::byte*>(&nowhere);
  const std::array<TokenId, 1> tokens = {0};
  const std::array<RowRange, 1> ranges = {{{.rows = 1}}};
  int least_free_columns = INT_MAX;
  const Pass pass = {.backend = backend,
                     .ranks = alone,
                     .tokens = tokens,
                     .ranges = ranges,
                     .cache = {bytes, &model.sizes.cache},
                     .scratch = {&nowhere, 1, INT_MAX},
                     .slots = {bytes},
                     .journal = {&nowhere},
                     .least_free_columns = &least_free_columns};
  const Tensor logits = {&nowhere, 1, model.sizes.shape.vocab_size};
  RETURN_IF_ERROR(model.Forward(pass, std::array{0}, logits, DraftCapture()));
  model.Replay(pass);
  if (model.drafter != nullptr) {
    const SamplingSettings greedy = {.temperature = 0};
    const RowJob job = {.settings = &greedy};
    RETURN_IF_ERROR(model.drafter->Propose(pass, logits, {&job, 1}, DraftCapture()).status());
  }
  return INT_MAX - least_free_columns;
}

}  // namespace tandem
