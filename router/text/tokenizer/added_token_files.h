#pragma once

#include "router/text/tokenizer/tokenizer_field.h"
#include "router/text/tokenizer/tokenizer_files.h"

namespace tandem {

// Merges what tokenizer.json, tokenizer_config.json and special_tokens_map.json say of added
// tokens. `spec` must have its vocabulary already.
absl::Status ReadAddedTokens(const TokenizerField& file, const TokenizerField& config,
                             const TokenizerField& special_map, TokenizerSpec& spec);

}  // namespace tandem
