#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "router/text/tokenizer/tokenizer_files.h"

namespace tandem {

// Whether the folder's tokenizer is Mistral's tekken.json. Beside a tokenizer.json it is so only
// for Mistral 3, some of whose releases have the wrong pattern in that file.
bool ReadsTekken(const std::filesystem::path& model_folder);

// Reads tekken.json: tiktoken's kind of vocabulary, with the special tokens' ids first.
absl::StatusOr<TokenizerSpec> ReadTekkenFile(const std::filesystem::path& model_folder);

}  // namespace tandem
