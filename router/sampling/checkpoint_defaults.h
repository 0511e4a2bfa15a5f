#pragma once

// A model folder's settings for generation. As in transformers, they are in generation_config.json
// or, without that file, in config.json.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/sampling/sampling_settings.h"
#include "router/sampling/token_rules.h"

namespace tandem {

// What the checkpoint says of an output, beyond how to sample it.
struct OutputDefaults {
  TokenRules rules;                    // suppress_tokens, begin_suppress_tokens, bad_words_ids
  uint32_t min_tokens = 0;             // min_new_tokens
  std::optional<uint32_t> max_tokens;  // max_new_tokens
  std::optional<uint32_t> max_length;  // Of the prompt and the output together.
  std::vector<std::string> stop_strings;
};

absl::StatusOr<SamplingSettings> ReadCheckpointDefaults(const std::filesystem::path& folder);

// Refuses, by name, a setting that would change the output and is not implemented.
absl::StatusOr<OutputDefaults> ReadOutputDefaults(const std::filesystem::path& folder,
                                                  int vocab_size,
                                                  std::span<const TokenId> end_tokens);

// The text of every setting that the two functions above obey, for a hash.
absl::StatusOr<std::string> DumpCheckpointDefaults(const std::filesystem::path& folder);

}  // namespace tandem
