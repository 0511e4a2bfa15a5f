#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "proto/model_files/gguf/model.h"

namespace tandem {

// The model's tokenizer.json. GGUF gives the rules for splitting text only by a name, and one that
// is not known is refused.
absl::StatusOr<Json> TokenizerOfGguf(const GgufModel& model);

// Its tokenizer_config.json: the chat templates, and the special tokens that they may name.
absl::StatusOr<Json> TokenizerConfigOfGguf(const GgufModel& model);

// The ids of the tokens that end an answer.
absl::StatusOr<std::vector<int>> EndTokensOfGguf(const GgufModel& model);

}  // namespace tandem
