#include "router/text/tokenizer/tiktoken.h"

#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "proto/runtime/files.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;

// How many ids after the ordinary tokens' are kept for special tokens.
constexpr int kSpecialTokenIds = 256;
constexpr size_t kMaxTokenBytes = 4096;

// The vocabulary does not hold its pattern: Kimi's is in the checkpoint's tokenization_kimi.py.
std::string KimiPattern() {
  const std::string_view lead = R"([^\r\n\p{L}\p{N}]?)";
  const std::string_view upper = R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]])";
  const std::string_view lower = R"([\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]])";
  const std::string_view contraction = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?";
  return absl::StrCat(R"(\p{Han}+|)", lead, upper, "*", lower, "+", contraction, "|", lead, upper,
                      "+", lower, "*", contraction,
                      R"(|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)");
}

template <class... Parts>
absl::Status Invalid(const fs::path& file, const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(file.string(), ": ", parts...));
}

// Each line is a token in base64 and its rank, which is also its id.
absl::StatusOr<Vocabulary> ReadRanks(const fs::path& file) {
  ASSIGN_OR_RETURN(const std::string text, ReadTextFile(file));
  const std::vector<std::string_view> lines = absl::StrSplit(text, '\n', absl::SkipWhitespace());
  Vocabulary vocabulary;
  vocabulary.reserve(lines.size());
  std::vector<bool> taken(lines.size());
  for (const std::string_view line : lines) {
    const auto fault = [&](const auto&... parts) {
      return Invalid(file, "the line `", absl::CHexEscape(line.substr(0, 80)), "` ", parts...);
    };
    const std::pair<std::string_view, std::string_view> fields =
        absl::StrSplit(line, absl::MaxSplits(' ', 1));
    std::string token;
    uint32_t rank = 0;
    if (!absl::Base64Unescape(fields.first, &token) || token.empty() ||
        token.size() > kMaxTokenBytes || !absl::SimpleAtoi(fields.second, &rank)) {
      return fault("must be 1 to ", kMaxTokenBytes, " bytes in base64, a space and a rank");
    }
    if (rank >= lines.size()) return fault("has a rank beyond the ", lines.size(), " tokens");
    if (taken[rank] || !vocabulary.emplace(SpellBytes(token), rank).second) {
      return fault("repeats a token or a rank");
    }
    taken[rank] = true;
  }
  for (int byte = 0; byte < 256; ++byte) {
    if (!vocabulary.contains(SpellBytes(std::string(1, byte)))) {
      return Invalid(file, "there is no token for the byte ", byte);
    }
  }
  return vocabulary;
}

// No message may forge any of these. Those that the file does not call special, such as </think>,
// are text in an output.
absl::StatusOr<std::vector<AddedToken>> SpecialTokens(const fs::path& file, const Json& config,
                                                      TokenId first) {
  std::vector<AddedToken> tokens;
  for (TokenId id = first; id < first + kSpecialTokenIds; ++id) {
    tokens.push_back({absl::StrCat("<|reserved_token_", id, "|>"), id, /*special=*/true});
  }
  const Json names = config.value("added_tokens_decoder", Json());
  if (!names.is_object()) return Invalid(file, "added_tokens_decoder must be an object");
  for (const auto& [key, entry] : names.items()) {
    TokenId id = 0;
    if (!absl::SimpleAtoi(key, &id) || id < first || id - first >= kSpecialTokenIds) {
      return Invalid(file, "added_tokens_decoder has the id ", key, "; special tokens have ", first,
                     " to ", first + kSpecialTokenIds - 1);
    }
    const auto content = entry.find("content");
    if (content == entry.end() || !content->is_string()) {
      return Invalid(file, "added_tokens_decoder[", key, "].content must be a string");
    }
    const bool special = entry.value("special", Json()) == true;
    tokens[id - first] = {.content = *content, .id = id, .special = special, .is_markup = !special};
  }
  return tokens;
}

}  // namespace

absl::StatusOr<TokenizerSpec> ReadTiktokenFiles(const fs::path& model_folder) {
  const fs::path config_file = model_folder / "tokenizer_config.json";
  ASSIGN_OR_RETURN(const Json config, ReadJsonObject(config_file));
  if (const Json name = config.value("tokenizer_class", Json()); name != "TikTokenTokenizer") {
    return absl::UnimplementedError(
        absl::StrCat(config_file.string(), ": tokenizer_class is ", name.dump(),
                     "; with tiktoken.model, Tandem supports Kimi's TikTokenTokenizer"));
  }
  TokenizerSpec spec = {.bpe = {.byte_level = true, .ignore_merges = true, .merge_by_id = true},
                        .decoder = {.byte_level = true}};
  ASSIGN_OR_RETURN(spec.bpe.vocabulary, ReadRanks(model_folder / "tiktoken.model"));
  const TokenId ranks = spec.bpe.vocabulary.size();
  ASSIGN_OR_RETURN(spec.added_tokens, SpecialTokens(config_file, config, ranks));
  spec.size = ranks + kSpecialTokenIds;
  ASSIGN_OR_RETURN(Pattern words, Pattern::Regex(KimiPattern()));
  spec.pre_tokenizer.emplace_back(SplitStep{std::move(words)});
  return spec;
}

}  // namespace tandem
