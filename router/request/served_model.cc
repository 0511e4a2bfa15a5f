#include "router/request/served_model.h"

#include <algorithm>
#include <climits>
#include <nlohmann/json.hpp>

#include "absl/crc/crc32c.h"
#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "proto/model_files/hub_cache.h"
#include "proto/runtime/files.h"
#include "router/text/template/template_files.h"
#include "router/text/tokenizer/tekken.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;

constexpr double kMaxVocabulary = 1 << 26;

// Raise this with any change to how messages are rearranged for a template, or to how replies are
// read, that gives a served chat another answer.
constexpr std::string_view kChatRulesVersion = "1";

bool IsIntegerBelow(const Json& value, double end) {
  if (!value.is_number()) return false;
  const auto number = value.get<double>();
  return number >= 0 && number < end && number == static_cast<int>(number);
}

void AddEndToken(TokenId token, ServedModel& model) {
  if (std::ranges::count(model.end_tokens, token) == 0) model.end_tokens.push_back(token);
}

absl::Status AddEndTokens(const fs::path& file, const Json& config, ServedModel& model) {
  // Iterating gives a list's items, a lone number itself, and nothing for null.
  for (const Json& id : config.value("eos_token_id", Json())) {
    if (!IsIntegerBelow(id, model.vocab_size)) {
      return absl::InvalidArgumentError(absl::StrCat(file.string(), ": eos_token_id has ",
                                                     id.dump(), "; the vocabulary has ",
                                                     model.vocab_size, " tokens"));
    }
    AddEndToken(id.get<TokenId>(), model);
  }
  return absl::OkStatus();
}

void AddEndTokenNamed(std::string_view name, ServedModel& model) {
  const std::optional<TokenId> token = model.tokenizer->Find(name);
  if (token && *token < model.vocab_size) AddEndToken(*token, model);
}

// Some releases name the token that ends a turn nowhere else.
absl::Status AddTokenizersEndToken(const fs::path& folder, ServedModel& model) {
  ASSIGN_OR_RETURN(const Json config, ReadOptionalJsonObject(folder / "tokenizer_config.json"));
  const Json entry = config.value("eos_token", Json());
  const Json& name = entry.contains("content") ? entry["content"] : entry;
  if (name.is_string()) AddEndTokenNamed(name.get<std::string>(), model);
  if (ReadsTekken(folder)) AddEndTokenNamed("</s>", model);
  return absl::OkStatus();
}

// A model that also reads images keeps the settings of its text model apart. Gemma 3's releases
// leave out those that have transformers' default.
Json TextConfigOf(const Json& config) {
  Json text_config = config.value("text_config", Json());
  if (!text_config.is_object()) return Json::object();
  if (config.value("model_type", Json()) == "gemma3") {
    text_config.emplace("vocab_size", 262208);
    text_config.emplace("max_position_embeddings", 131072);
  }
  return text_config;
}

// Of whatever decides which tokens a request stands for, and where and how its output ends.
absl::StatusOr<std::string> HashText(const fs::path& folder, const Json& config,
                                     const ServedModel& model) {
  absl::crc32c_t hash{0};
  const auto add = [&hash](std::string_view part) {
    hash = absl::ExtendCrc32c(absl::ExtendCrc32c(hash, absl::StrCat(part.size(), ":")), part);
  };
  add(model.options.allow_special_tokens ? "special tokens count" : "");
  if (model.options.trainer.sampled_logprobs) add("log probabilities as sampled");
  for (const char* name :
       {"tokenizer.json", "tiktoken.model", "tokenizer_config.json", "special_tokens_map.json"}) {
    add(ReadTextFile(folder / name).value_or(""));
  }
  if (ReadsTekken(folder)) add(ReadTextFile(folder / kTekkenFile).value_or(""));
  add(config.value("model_type", Json()).dump());  // The tokenizer's spacing depends on it.
  std::vector<TokenId> end_tokens = model.end_tokens;
  std::ranges::sort(end_tokens);
  add(absl::StrJoin(end_tokens, ","));
  ASSIGN_OR_RETURN(const std::string defaults, DumpCheckpointDefaults(folder));
  add(defaults);
  if (model.chat_template.ok()) {
    ASSIGN_OR_RETURN(const TemplateFiles files,
                     ReadTemplateFiles(folder, model.options.chat_template));
    add(files.usual.text);
    add(files.tool_use ? files.tool_use->text : "");
    add(absl::StrCat(kChatRulesVersion, model.output_format.framing->revision));
    add(model.output_format.is_general() ? GeneralToolsWording() : "");
  }
  return absl::StrCat(absl::Hex(static_cast<uint32_t>(hash), absl::kZeroPad8));
}

}  // namespace

absl::StatusOr<ServedModel> ServedModel::Load(const fs::path& folder,
                                              const ServedModelOptions& options) {
  ServedModel model;
  model.options = options;
  const fs::path config_file = folder / "config.json";
  ASSIGN_OR_RETURN(const Json config, ReadJsonObject(config_file));
  const Json text_config = TextConfigOf(config);
  const Json vocab_size = text_config.value("vocab_size", config.value("vocab_size", Json()));
  if (!IsIntegerBelow(vocab_size, kMaxVocabulary)) {
    return absl::InvalidArgumentError(config_file.string() + ": vocab_size must be an integer");
  }
  model.vocab_size = vocab_size.get<int>();
  const Json positions =
      text_config.value("max_position_embeddings", config.value("max_position_embeddings", Json()));
  if (IsIntegerBelow(positions, INT_MAX)) model.max_positions = positions.get<int>();
  const fs::path generation_file = folder / "generation_config.json";
  ASSIGN_OR_RETURN(const Json generation_config, ReadOptionalJsonObject(generation_file));
  RETURN_IF_ERROR(AddEndTokens(config_file, config, model));
  RETURN_IF_ERROR(AddEndTokens(config_file, text_config, model));
  RETURN_IF_ERROR(AddEndTokens(generation_file, generation_config, model));
  ASSIGN_OR_RETURN(model.sampling_defaults, ReadCheckpointDefaults(folder));
  ASSIGN_OR_RETURN(model.tokenizer, Tokenizer::Load(folder));
  RETURN_IF_ERROR(AddTokenizersEndToken(folder, model));

  model.chat_template = ChatTemplate::Load(folder, options.chat_template);
  if (absl::Status status = model.chat_template.status(); !status.ok()) {
    if (!options.chat_template.empty()) return status;
    model.chat_template = absl::FailedPreconditionError(absl::StrCat(
        "this model cannot chat, only complete text (see --chat-template): ", status.message()));
    LOG(WARNING) << model.chat_template.status().message();
  }
  if (model.chat_template.ok()) model.output_format = DetectOutputFormat(**model.chat_template);
  for (const std::string_view name : model.output_format.framing->end_tokens) {
    if (!name.empty()) AddEndTokenNamed(name, model);
  }
  ASSIGN_OR_RETURN(model.output_defaults,
                   ReadOutputDefaults(folder, model.vocab_size, model.end_tokens));
  if (model.output_format.is_general()) {
    LOG(INFO) << "the chat template has no tool format that Tandem knows, so Tandem introduces "
                 "tools to the model itself, in its general format";
  }
  ASSIGN_OR_RETURN(model.identity, ModelIdentity::Of(folder));
  model.hub_commit = SnapshotCommit(folder).value_or("");
  ASSIGN_OR_RETURN(model.text_hash, HashText(folder, config, model));
  return model;
}

absl::StatusOr<std::vector<TokenId>> ServedModel::CheckIds(absl::Span<const uint32_t> ids,
                                                           std::string_view field) const {
  const auto bad = std::ranges::find_if(ids, [&](uint32_t id) { return id >= vocab_size; });
  if (bad == ids.end()) return std::vector<TokenId>(ids.begin(), ids.end());
  return absl::InvalidArgumentError(absl::StrCat(field, "[", bad - ids.begin(), "] is ", *bad,
                                                 "; the vocabulary has ", vocab_size, " tokens"));
}

}  // namespace tandem
