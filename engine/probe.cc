#include "engine/probe.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "engine/loaded_model.h"

namespace tandem {
namespace {

constexpr int kDecodeProbeTokens = 2;
// A GPU has other kernels for more than 64 rows.
constexpr int kPrefillProbeTokens = 72;

absl::crc32c_t ExtendByLogits(absl::crc32c_t hash, std::span<const float> logits) {
  return absl::ExtendCrc32c(hash,
                            {reinterpret_cast<const char*>(logits.data()), logits.size_bytes()});
}

TokenId ProbeToken(const Engine& engine, int position) {
  return engine.vocab_size() / (position + 2);
}

}  // namespace

absl::StatusOr<absl::crc32c_t> ProbeDecode(Engine& engine, absl::crc32c_t hash) {
  ASSIGN_OR_RETURN(const std::unique_ptr<SequenceState> state, engine.NewState());
  for (int at = 0; at < std::min(kDecodeProbeTokens, engine.info().context_length); ++at) {
    ASSIGN_OR_RETURN(const std::vector<float> logits,
                     engine.ForwardToken(ProbeToken(engine, at), at, *state));
    hash = ExtendByLogits(hash, logits);
  }
  return hash;
}

absl::StatusOr<absl::crc32c_t> ProbePrefill(const std::shared_ptr<Backend>& backend,
                                            const std::shared_ptr<Communicator>& ranks,
                                            const std::shared_ptr<const LoadedModel>& model,
                                            absl::crc32c_t hash) {
  const ModelSizes& sizes = model->sizes;
  const int rows = std::min(kPrefillProbeTokens, sizes.shape.context_length);
  const EngineLimits limits = {.cache_tokens = rows,
                               .max_batch_tokens = std::max(rows, sizes.draft_block + 1),
                               .max_sequences = 1};
  ASSIGN_OR_RETURN(const std::unique_ptr<Engine> engine,
                   Engine::Create(backend, ranks, model, limits));
  ASSIGN_OR_RETURN(const std::unique_ptr<SequenceState> state, engine->NewState());
  RowGroup prompt = {RowState::kShared, {state.get()}};
  for (int at = 0; at < rows; ++at) prompt.tokens.push_back(ProbeToken(*engine, at));
  ASSIGN_OR_RETURN(const StepOutputs outputs, engine->Forward({{prompt}, {rows - 1}}));

  const SamplingSettings settings;
  const RowJob job = {.settings = &settings};
  RETURN_IF_ERROR(backend->ProcessLogits({&outputs.logits, 1}, {&job, 1}).status());
  ASSIGN_OR_RETURN(const std::vector<float> logits, backend->Download(outputs.logits));
  return ExtendByLogits(hash, logits);
}

}  // namespace tandem
