#include "engine/probe.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "engine/checkpoint/finite.h"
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

// Those of each step, one after another.
absl::StatusOr<std::vector<float>> DecodeProbeLogits(Engine& engine) {
  ASSIGN_OR_RETURN(const std::unique_ptr<SequenceState> state, engine.NewState());
  std::vector<float> all;
  for (int at = 0; at < std::min(kDecodeProbeTokens, engine.info().context_length); ++at) {
    ASSIGN_OR_RETURN(const std::vector<float> logits,
                     engine.ForwardToken(ProbeToken(engine, at), at, *state));
    all.insert(all.end(), logits.begin(), logits.end());
  }
  return all;
}

}  // namespace

absl::StatusOr<absl::crc32c_t> ProbeDecode(Engine& engine, absl::crc32c_t hash) {
  ASSIGN_OR_RETURN(const std::vector<float> logits, DecodeProbeLogits(engine));
  return ExtendByLogits(hash, logits);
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
  // With logits at both ends, all rows go through the last MLP too.
  const std::vector<int> ends = rows > 1 ? std::vector{0, rows - 1} : std::vector{0};
  ASSIGN_OR_RETURN(const StepOutputs outputs, engine->Forward({{prompt}, ends}));
  if (!sizes.stage.is_last()) return hash;

  const Tensor last = outputs.logits.Rows(outputs.logits.rows - 1, 1);
  const SamplingSettings settings;
  const RowJob job = {.settings = &settings};
  RETURN_IF_ERROR(backend->ProcessLogits({&last, 1}, {&job, 1}).status());
  ASSIGN_OR_RETURN(const std::vector<float> logits, backend->Download(last));
  return ExtendByLogits(hash, logits);
}

absl::StatusOr<absl::crc32c_t> ProbeApart(const std::shared_ptr<Backend>& backend,
                                          const std::shared_ptr<Communicator>& ranks,
                                          const std::shared_ptr<const LoadedModel>& model,
                                          int context_length) {
  absl::crc32c_t hash{0};
  if (backend->needs_warm_up()) {
    ASSIGN_OR_RETURN(hash, ProbePrefill(backend, ranks, model, hash));
  }
  const EngineLimits limits = {.context_length = context_length,
                               .cache_tokens = kDecodeProbeTokens,
                               .max_batch_tokens = model->sizes.draft_block + 1,
                               .max_sequences = 1};
  ASSIGN_OR_RETURN(const std::unique_ptr<Engine> engine,
                   Engine::Create(backend, ranks, model, limits));
  ASSIGN_OR_RETURN(const std::vector<float> logits, DecodeProbeLogits(*engine));
  if (!AllFinite(DType::kFloat32, std::as_bytes(std::span(logits)))) {
    return absl::InvalidArgumentError("the weights give logits that are not finite");
  }
  return ExtendByLogits(hash, logits);
}

}  // namespace tandem
