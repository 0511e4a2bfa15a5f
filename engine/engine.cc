#include "engine/engine.h"

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace tandem {

absl::StatusOr<std::vector<DraftBlock>> Engine::Draft(std::span<const DraftRequest> /*requests*/) {
  return absl::InvalidArgumentError("the engine has no drafter");
}

absl::StatusOr<std::vector<float>> Engine::ForwardToken(TokenId token, int position,
                                                        SequenceState& state) {
  if (position != state.length()) {
    return absl::InvalidArgumentError(
        absl::StrCat("position is ", position, "; the sequence has ", state.length(), " tokens"));
  }
  const StackedStep step = {.groups = {{RowState::kPerSequence, {&state}, {token}}},
                            .logit_rows = {0}};
  ASSIGN_OR_RETURN(const StepOutputs outputs, Forward(step));
  return backend().Download(outputs.logits);
}

}  // namespace tandem
