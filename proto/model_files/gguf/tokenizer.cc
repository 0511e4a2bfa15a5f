#include "proto/model_files/gguf/tokenizer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <optional>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"

namespace tandem {
namespace {

constexpr char kGgufTokens[] = "tokenizer.ggml.tokens";
constexpr char kGgufSpaceMarker[] = "\u2581";
constexpr size_t kMaxGgufTokens = 1 << 20;
constexpr size_t kMaxPieceBytes = 256;  // Of a SentencePiece token, each of whose cuts is tried.
constexpr size_t kMaxDerivedMergeBytes = 32 << 20;

// The values of tokenizer.ggml.token_type.
enum class GgufTokenType : uint8_t {
  kNormal = 1,
  kUnknown,
  kControl,
  kUserDefined,
  kUnused,
  kByte
};

// A file records one end token, where the model's generation_config.json may have listed several.
constexpr auto kGgufEndTokens =
    std::to_array<std::string_view>({"<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>",
                                     "<|end_of_text|>", "<end_of_turn>", "<eos>"});
// Some of Gemma's files call these plain text, with which a message could forge a turn.
constexpr auto kGemmaTurnTokens =
    std::to_array<std::string_view>({"<start_of_turn>", "<end_of_turn>"});

// What a name in tokenizer.ggml.pre stands for.
struct GgufSplitRule {
  std::string_view name;
  std::string_view pattern;  // Applied before GPT-2's, or in its place.
  bool then_as_gpt2 = false;
  bool composes = false;     // Text is first put in Unicode's NFC.
  bool whole_words = false;  // A word in the vocabulary is one token, whatever the merges give.
  bool adds_bos = false;     // Unless the file says otherwise.
};

constexpr std::string_view kLlama3Words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3})"
    R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kQwen2Words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})"
    R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kTekkenWords =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+)"
    R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)"
    R"(|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

constexpr auto kGgufSplitRules = std::to_array<GgufSplitRule>({
    {.name = "deepseek-r1-qwen", .pattern = kQwen2Words, .composes = true},
    {.name = "gpt-2", .then_as_gpt2 = true},
    {.name = "llama-bpe", .pattern = kLlama3Words, .whole_words = true, .adds_bos = true},
    {.name = "llama3", .pattern = kLlama3Words, .whole_words = true, .adds_bos = true},
    {.name = "pixtral", .pattern = kTekkenWords, .whole_words = true, .adds_bos = true},
    {.name = "qwen2", .pattern = kQwen2Words, .composes = true},
    {.name = "smaug-bpe", .pattern = kLlama3Words, .whole_words = true},  // SmolLM3's too.
    {.name = "smollm", .pattern = R"(\p{N})", .then_as_gpt2 = true},
    {.name = "tekken", .pattern = kTekkenWords, .whole_words = true, .adds_bos = true},
});

// The tokens of a model, which must outlive it.
struct GgufVocabulary {
  static absl::StatusOr<GgufVocabulary> Read(const GgufModel& model) {
    GgufVocabulary vocabulary = {.model = model, .tokens = model.metadata.Strings(kGgufTokens)};
    if (vocabulary.tokens.empty() || vocabulary.tokens.size() > kMaxGgufTokens) {
      return model.RefuseKey(kGgufTokens,
                             absl::StrCat("it must list 1 to ", kMaxGgufTokens, " strings"));
    }
    ASSIGN_OR_RETURN(const std::vector<double> types, vocabulary.ForEachToken("token_type", 1));
    for (const double type : types) {
      if (type < 1 || type > static_cast<int>(GgufTokenType::kByte)) {
        return model.Refuse("tokenizer.ggml.token_type has the unknown type ", type);
      }
      vocabulary.types.push_back(static_cast<GgufTokenType>(static_cast<int>(type)));
    }
    return vocabulary;
  }

  // The list tokenizer.ggml.NAME, or `fallback` for each token if there is none.
  absl::StatusOr<std::vector<double>> ForEachToken(std::string_view name, double fallback) const {
    const std::string key = absl::StrCat("tokenizer.ggml.", name);
    const Json list = model.metadata.Value(key);
    if (list.is_null()) return std::vector<double>(tokens.size(), fallback);
    const auto is_number = [](const Json& item) {
      return item.is_number() && !std::isnan(item.get<double>());
    };
    if (list.is_array() && list.size() == tokens.size() && std::ranges::all_of(list, is_number)) {
      return list.get<std::vector<double>>();
    }
    return model.RefuseKey(key, "it must list a number for each token");
  }

  // The token of a role such as "bos". Writers mark an absent one with an id outside the list.
  std::optional<int> Role(std::string_view role) const {
    Json id = model.metadata.Value(absl::StrCat("tokenizer.ggml.", role, "_token_id"));
    if (id.is_null() && is_sentence_piece()) {  // SentencePiece's defaults.
      id = Json({{"unknown", 0}, {"bos", 1}, {"eos", 2}}).value(role, Json());
    }
    if (!id.is_number_integer() || id.get<uint64_t>() >= tokens.size()) return std::nullopt;
    return id.get<int>();
  }

  bool Flag(std::string_view name, bool fallback) const {
    const Json flag = model.metadata.Value(absl::StrCat("tokenizer.ggml.", name));
    return flag.is_boolean() ? flag.get<bool>() : fallback;
  }

  bool is_sentence_piece() const { return model.metadata.Value("tokenizer.ggml.model") == "llama"; }

  bool IsSpecial(size_t id) const {
    return types[id] == GgufTokenType::kControl || types[id] == GgufTokenType::kUnknown ||
           std::ranges::count(kGemmaTurnTokens, tokens[id]) > 0;
  }

  const GgufModel& model;
  std::vector<std::string_view> tokens;
  std::vector<GgufTokenType> types;
};

using GgufTokenIds = absl::flat_hash_map<std::string_view, int>;

// Fills in model.vocab and added_tokens. Unused tokens only pad the list, and are left out.
absl::StatusOr<GgufTokenIds> AddGgufTokens(const GgufVocabulary& vocabulary, Json& tokenizer) {
  GgufTokenIds ids;
  Json::object_t spellings;
  spellings.reserve(vocabulary.tokens.size());
  Json added = Json::array();
  for (int id = 0; id < std::ssize(vocabulary.tokens); ++id) {
    const std::string_view token = vocabulary.tokens[id];
    if (vocabulary.types[id] == GgufTokenType::kUnused || token.empty()) continue;
    if (!ids.emplace(token, id).second) {
      return vocabulary.model.Refuse(kGgufTokens, " has \"", absl::CHexEscape(token.substr(0, 40)),
                                     "\" twice");
    }
    spellings.emplace_back(token, id);  // It skips the linear search that inserting a key makes.
    const bool special = vocabulary.IsSpecial(id);
    if (special || vocabulary.types[id] == GgufTokenType::kUserDefined) {
      added.push_back(
          {{"id", id}, {"content", token}, {"special", special}, {"normalized", false}});
    }
  }
  tokenizer["model"]["vocab"] = std::move(spellings);
  tokenizer["added_tokens"] = std::move(added);
  return ids;
}

// SentencePiece lists no merges. It joins the neighbours that spell the token of the best score,
// and of equals the leftmost. That is the longest left token here, since a run grows from its left.
absl::StatusOr<Json> MergesFromScores(const GgufVocabulary& vocabulary, const GgufTokenIds& ids) {
  ASSIGN_OR_RETURN(std::vector<double> scores, vocabulary.ForEachToken("scores", 0));
  struct Merge {
    int id;
    int cut;
  };
  std::vector<Merge> merges;
  size_t merge_bytes = 0;
  for (int id = 0; id < std::ssize(scores); ++id) {
    const std::string_view token = vocabulary.tokens[id];
    if (vocabulary.types[id] != GgufTokenType::kNormal) continue;
    if (token.size() > kMaxPieceBytes || merge_bytes > kMaxDerivedMergeBytes) {
      return vocabulary.model.Refuse(kGgufTokens, " is past a limit at token ", id, ": ",
                                     kMaxPieceBytes, " bytes for a token, and ",
                                     kMaxDerivedMergeBytes >> 20, " MiB for all merges");
    }
    for (int cut = 1; cut < std::ssize(token); ++cut) {
      if (!ids.contains(token.substr(0, cut)) || !ids.contains(token.substr(cut))) continue;
      merges.push_back({id, cut});
      merge_bytes += token.size();
    }
  }
  // A file made from a tokenizer.json has one score for all. Its ids are in the order of merging.
  const bool has_scores = std::ranges::any_of(
      merges, [&](const Merge& merge) { return scores[merge.id] != scores[merges[0].id]; });
  std::ranges::sort(merges, std::greater(), [&](const Merge& merge) {
    return std::tuple(has_scores ? scores[merge.id] : -merge.id, merge.cut, -merge.id);
  });
  Json list = Json::array();
  for (const auto [id, cut] : merges) {
    const std::string_view token = vocabulary.tokens[id];
    list.push_back(Json::array({token.substr(0, cut), token.substr(cut)}));
  }
  return list;
}

// These two return whether a text starts with BOS, unless the file says otherwise.
absl::StatusOr<bool> AddSentencePieceRules(const GgufVocabulary& vocabulary,
                                           const GgufTokenIds& ids, Json& tokenizer) {
  Json& bpe = tokenizer["model"];
  ASSIGN_OR_RETURN(bpe["merges"], MergesFromScores(vocabulary, ids));
  bpe["byte_fallback"] = true;
  bpe["fuse_unk"] = true;
  if (const auto id = vocabulary.Role("unknown")) bpe["unk_token"] = vocabulary.tokens[*id];
  const bool space_first = vocabulary.Flag("add_space_prefix", true);
  tokenizer["pre_tokenizer"] = {{"type", "Metaspace"},
                                {"replacement", kGgufSpaceMarker},
                                {"prepend_scheme", space_first ? "first" : "never"},
                                {"split", false}};
  const Json steps = {
      {{"type", "Replace"}, {"pattern", {{"String", kGgufSpaceMarker}}}, {"content", " "}},
      {{"type", "ByteFallback"}},
      {{"type", "Fuse"}},
      {{"type", "Strip"}, {"content", " "}, {"start", space_first ? 1 : 0}, {"stop", 0}}};
  tokenizer["decoder"] = {{"type", "Sequence"}, {"decoders", steps}};
  return true;
}

absl::StatusOr<bool> AddByteLevelRules(const GgufModel& model, Json& tokenizer) {
  const Json name = model.metadata.Value("tokenizer.ggml.pre");
  const auto* rule = std::ranges::find_if(
      kGgufSplitRules, [&](const GgufSplitRule& known) { return name == known.name; });
  if (rule == kGgufSplitRules.end()) {
    const auto append_name = [](std::string* out, const auto& known) { out->append(known.name); };
    return model.RefuseKey(
        "tokenizer.ggml.pre",
        "the supported pre-tokenizers are " + absl::StrJoin(kGgufSplitRules, ", ", append_name));
  }
  tokenizer["model"]["merges"] = model.metadata.Value("tokenizer.ggml.merges");
  if (!tokenizer["model"]["merges"].is_array()) {
    return model.RefuseKey("tokenizer.ggml.merges", "it must be a list of strings");
  }
  tokenizer["model"]["ignore_merges"] = rule->whole_words;
  if (rule->composes) tokenizer["normalizer"] = {{"type", "NFC"}};
  Json steps = Json::array();
  if (!rule->pattern.empty()) {
    steps.push_back(
        {{"type", "Split"}, {"pattern", {{"Regex", rule->pattern}}}, {"behavior", "Isolated"}});
  }
  steps.push_back(
      {{"type", "ByteLevel"}, {"add_prefix_space", false}, {"use_regex", rule->then_as_gpt2}});
  tokenizer["pre_tokenizer"] = {{"type", "Sequence"}, {"pretokenizers", steps}};
  tokenizer["decoder"] = {{"type", "ByteLevel"}};
  return rule->adds_bos;
}

Json TokensAroundText(const GgufVocabulary& vocabulary, bool usually_adds_bos) {
  Json processor = {{"type", "TemplateProcessing"}};
  const auto add = [&](const char* role, bool usually) {
    const std::optional<int> id = vocabulary.Role(role);
    if (!id || !vocabulary.Flag(absl::StrCat("add_", role, "_token"), usually)) return;
    processor["single"].push_back({{"SpecialToken", {{"id", role}}}});
    processor["special_tokens"][role]["ids"] = Json::array({*id});
  };
  add("bos", usually_adds_bos);
  processor["single"].push_back({{"Sequence", {{"id", "A"}}}});
  add("eos", false);
  return processor;
}

}  // namespace

absl::StatusOr<Json> TokenizerOfGguf(const GgufModel& model) {
  ASSIGN_OR_RETURN(const GgufVocabulary vocabulary, GgufVocabulary::Read(model));
  if (!vocabulary.is_sentence_piece() && model.metadata.Value("tokenizer.ggml.model") != "gpt2") {
    return model.RefuseKey("tokenizer.ggml.model", "gpt2 and llama are supported");
  }
  // An ordered object copies its values when it grows, so all keys are there from the start.
  Json tokenizer = {{"normalizer", nullptr},     {"pre_tokenizer", nullptr},
                    {"post_processor", nullptr}, {"decoder", nullptr},
                    {"added_tokens", nullptr},   {"model", {{"type", "BPE"}}}};
  for (const char* key :
       {"unk_token", "fuse_unk", "byte_fallback", "ignore_merges", "vocab", "merges"}) {
    tokenizer["model"][key] = nullptr;
  }
  ASSIGN_OR_RETURN(const GgufTokenIds ids, AddGgufTokens(vocabulary, tokenizer));
  ASSIGN_OR_RETURN(const bool usually_adds_bos,
                   vocabulary.is_sentence_piece()
                       ? AddSentencePieceRules(vocabulary, ids, tokenizer)
                       : AddByteLevelRules(model, tokenizer));
  tokenizer["post_processor"] = TokensAroundText(vocabulary, usually_adds_bos);
  return tokenizer;
}

absl::StatusOr<Json> TokenizerConfigOfGguf(const GgufModel& model) {
  ASSIGN_OR_RETURN(const GgufVocabulary vocabulary, GgufVocabulary::Read(model));
  Json config = Json::object();
  for (const auto& [role, key] : {std::pair{"bos", "bos_token"},
                                  {"eos", "eos_token"},
                                  {"unknown", "unk_token"},
                                  {"padding", "pad_token"}}) {
    const std::optional<int> id = vocabulary.Role(role);
    if (!id) continue;
    // Naming a token here makes it special, and a config's pad_token_id may be that of "!".
    const std::string_view token = vocabulary.tokens[*id];
    const bool is_markup = token.starts_with('<') && token.ends_with('>');
    if (is_markup || vocabulary.types[*id] != GgufTokenType::kNormal) config[key] = token;
  }
  for (const auto& [name, key] : {std::pair{"default", "tokenizer.chat_template"},
                                  {"tool_use", "tokenizer.chat_template.tool_use"}}) {
    const Json text = model.metadata.Value(key);
    if (!text.is_null()) config["chat_template"].push_back({{"name", name}, {"template", text}});
  }
  return config;
}

absl::StatusOr<std::vector<int>> EndTokensOfGguf(const GgufModel& model) {
  ASSIGN_OR_RETURN(const GgufVocabulary vocabulary, GgufVocabulary::Read(model));
  std::vector<int> ids;
  for (const char* role : {"eos", "eot", "eom"}) {
    if (const std::optional<int> id = vocabulary.Role(role)) ids.push_back(*id);
  }
  for (int id = 0; id < std::ssize(vocabulary.tokens); ++id) {
    if (vocabulary.IsSpecial(id) && std::ranges::count(kGgufEndTokens, vocabulary.tokens[id]) > 0) {
      ids.push_back(id);
    }
  }
  return ids;
}

}  // namespace tandem
