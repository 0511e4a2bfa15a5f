#include "router/text/tokenizer/tekken.h"

#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "proto/runtime/files.h"
#include "router/text/tokenizer/tokenizer_field.h"
#include "router/text/tokenizer/tokenizer_json.h"

namespace tandem {
namespace {

constexpr int kMaxTekkenTokens = 1 << 22;
constexpr int kMaxTekkenSpecialTokens = 1 << 16;
constexpr size_t kMaxTekkenTokenBytes = 4096;

// Files up to version 7 may list no special tokens, and then have these, from id 0 on.
constexpr std::string_view kEarlySpecialTokens =
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] "
    "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]";

absl::Status CheckRank(const TokenizerField& entry, size_t position) {
  if (entry["rank"].Equals(position)) return absl::OkStatus();
  return entry["rank"].Invalid(absl::StrCat(position, ", its position"));
}

// The names of the first special tokens.
absl::StatusOr<std::vector<std::string>> NamedSpecialTokens(const TokenizerField& file) {
  const TokenizerField list = file["special_tokens"];
  const TokenizerField version = file["config"]["version"];
  std::vector<std::string> names;
  if (!list.present()) {
    if (!version.Equals("v3") && !version.Equals("v7")) return list.Invalid("a list");
    names = absl::StrSplit(kEarlySpecialTokens, ' ');
  }
  ASSIGN_OR_RETURN(const std::vector<TokenizerField> entries, list.Items());
  for (const TokenizerField& entry : entries) {
    RETURN_IF_ERROR(CheckRank(entry, names.size()));
    ASSIGN_OR_RETURN(std::string name, entry["token_str"].Text());
    if (name.empty() || name.size() > kMaxTekkenTokenBytes) {
      return entry["token_str"].Invalid(absl::StrCat("1 to ", kMaxTekkenTokenBytes, " bytes long"));
    }
    names.push_back(std::move(name));
  }
  return names;
}

// The tokens that get the ids from `first` up to `end`. The file may list more.
absl::StatusOr<Vocabulary> ReadOrdinaryTokens(const TokenizerField& list, TokenId first,
                                              TokenId end) {
  ASSIGN_OR_RETURN(const std::vector<TokenizerField> entries, list.Items());
  const size_t count = end - first;
  if (entries.size() < count)
    return list.Invalid(absl::StrCat("a list of ", count, " tokens or more"));
  Vocabulary vocabulary;
  vocabulary.reserve(count);
  for (size_t rank = 0; rank < count; ++rank) {
    RETURN_IF_ERROR(CheckRank(entries[rank], rank));
    const TokenizerField field = entries[rank]["token_bytes"];
    ASSIGN_OR_RETURN(const std::string encoded, field.Text());
    std::string token;
    if (!absl::Base64Unescape(encoded, &token) || token.empty() ||
        token.size() > kMaxTekkenTokenBytes) {
      return field.Invalid(absl::StrCat("1 to ", kMaxTekkenTokenBytes, " bytes in base64"));
    }
    if (rank < 256 && token != std::string(1, rank)) {
      return field.Invalid(absl::StrCat("the byte ", rank));
    }
    if (!vocabulary.emplace(SpellBytes(token), first + rank).second) {
      return field.Invalid("a token that no earlier entry has");
    }
  }
  return vocabulary;
}

}  // namespace

bool ReadsTekken(const std::filesystem::path& model_folder) {
  std::error_code ignored;
  if (!std::filesystem::exists(model_folder / "tekken.json", ignored)) return false;
  if (!std::filesystem::exists(model_folder / "tokenizer.json", ignored)) return true;
  const Json config = ReadJsonObject(model_folder / "config.json").value_or(Json::object());
  const Json type = config.value("model_type", Json());
  return type == "mistral3" || type == "ministral3";
}

absl::StatusOr<TokenizerSpec> ReadTekkenFile(const std::filesystem::path& model_folder) {
  const std::filesystem::path path = model_folder / "tekken.json";
  nlohmann::json root;
  RETURN_IF_ERROR(ReadTokenizerJson(path, root));
  const TokenizerField file(&root, absl::StrCat(path.string(), ": "));
  const TokenizerField size = file["config"]["default_vocab_size"];
  const TokenizerField special = file["config"]["default_num_special_tokens"];

  TokenizerSpec spec = {.bpe = {.byte_level = true, .ignore_merges = true, .merge_by_id = true},
                        .decoder = {.byte_level = true}};
  ASSIGN_OR_RETURN(spec.size, size.NumberBelow(kMaxTekkenTokens));
  ASSIGN_OR_RETURN(const TokenId first_ordinary, special.NumberBelow(kMaxTekkenSpecialTokens));
  ASSIGN_OR_RETURN(const std::vector<std::string> names, NamedSpecialTokens(file));
  if (first_ordinary < std::ssize(names))
    return special.Invalid(absl::StrCat("at least ", names.size()));
  if (spec.size < first_ordinary + 256)
    return size.Invalid(absl::StrCat("at least ", first_ordinary + 256));
  for (TokenId id = 0; id < first_ordinary; ++id) {
    const std::string name =
        id < std::ssize(names) ? names[id] : absl::StrCat("<SPECIAL_", id, ">");
    spec.added_tokens.push_back({name, id, /*special=*/true});
    if (name == "<s>") spec.prefix = {id};
  }
  ASSIGN_OR_RETURN(spec.bpe.vocabulary,
                   ReadOrdinaryTokens(file["vocab"], first_ordinary, spec.size));
  ASSIGN_OR_RETURN(const std::string pattern, file["config"]["pattern"].Text());
  ASSIGN_OR_RETURN(Pattern words, Pattern::Regex(pattern));
  spec.pre_tokenizer.emplace_back(SplitStep{std::move(words)});
  return spec;
}

}  // namespace tandem
