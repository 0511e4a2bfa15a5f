#pragma once

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "router/text/tokenizer/added_tokens.h"
#include "router/text/tokenizer/bpe.h"
#include "router/text/tokenizer/pipeline.h"
#include "router/text/tokenizer/tokenizer.h"

namespace tandem {

// How a token's spelling in the vocabulary becomes bytes.
struct DetokenizerSpec {
  std::vector<std::pair<std::string, std::string>> replacements;  // In order, before all else.
  bool byte_level = false;
  Tokenizer::Decoding decoding;
};

// What a model folder says about its tokenizer.
struct TokenizerSpec {
  std::vector<NormalizerStep> normalizer;
  std::vector<PreTokenizerStep> pre_tokenizer;
  BpeSpec bpe;
  std::vector<AddedToken> added_tokens;
  std::vector<TokenId> prefix;  // The post-processor's tokens before a text.
  std::vector<TokenId> suffix;  // The post-processor's tokens after a text.
  DetokenizerSpec decoder;
  int size = 0;  // One more than the highest id.
};

// Reads tokenizer.json, and amends it from tokenizer_config.json as transformers does.
absl::StatusOr<TokenizerSpec> ReadTokenizerFiles(const std::filesystem::path& model_folder);

}  // namespace tandem
