#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "router/text/tokenizer/tokenizer_files.h"

namespace tandem {

// Reads Kimi's tiktoken.model, and the names of its special tokens from tokenizer_config.json.
absl::StatusOr<TokenizerSpec> ReadTiktokenFiles(const std::filesystem::path& model_folder);

}  // namespace tandem
