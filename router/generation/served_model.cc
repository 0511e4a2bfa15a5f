#include "router/generation/served_model.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/crc/crc32c.h"
#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "proto/support/files.h"
#include "router/sampling/resolve_sampler.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;

constexpr double kMaxVocabulary = 1 << 26;

bool IsIntegerBelow(const Json& value, double end) {
  if (!value.is_number()) return false;
  const auto number = value.get<double>();
  return number >= 0 && number < end && number == static_cast<int>(number);
}

absl::Status AddEndTokens(const fs::path& file, ServedModel& model) {
  ASSIGN_OR_RETURN(const Json config, ReadOptionalJsonObject(file));
  // Iterating gives a list's items, a lone number itself, and nothing for null.
  for (const Json& id : config.value("eos_token_id", Json())) {
    if (!IsIntegerBelow(id, model.vocab_size)) {
      return absl::InvalidArgumentError(absl::StrCat(file.string(), ": eos_token_id has ",
                                                     id.dump(), "; the vocabulary has ",
                                                     model.vocab_size, " tokens"));
    }
    if (std::ranges::count(model.end_tokens, id.get<TokenId>()) == 0) {
      model.end_tokens.push_back(id.get<TokenId>());
    }
  }
  return absl::OkStatus();
}

std::string HashText(const fs::path& folder, const ServedModel& model) {
  absl::crc32c_t hash{model.options.allow_special_tokens ? 1U : 0U};
  for (const char* name : {"tokenizer.json", "tokenizer_config.json", "generation_config.json"}) {
    hash = absl::ExtendCrc32c(hash, ReadTextFile(folder / name).value_or(""));
  }
  if (model.chat_template.ok()) hash = absl::ExtendCrc32c(hash, (*model.chat_template)->source());
  return absl::StrCat(absl::Hex(static_cast<uint32_t>(hash), absl::kZeroPad8));
}

}  // namespace

absl::StatusOr<ServedModel> ServedModel::Load(const fs::path& folder,
                                              const ServedModelOptions& options) {
  ServedModel model;
  model.options = options;
  const fs::path config_file = folder / "config.json";
  ASSIGN_OR_RETURN(const Json config, ReadJsonObject(config_file));
  const Json vocab_size = config.value("vocab_size", Json());
  if (!IsIntegerBelow(vocab_size, kMaxVocabulary)) {
    return absl::InvalidArgumentError(config_file.string() + ": vocab_size must be an integer");
  }
  model.vocab_size = vocab_size.get<int>();
  RETURN_IF_ERROR(AddEndTokens(config_file, model));
  RETURN_IF_ERROR(AddEndTokens(folder / "generation_config.json", model));
  ASSIGN_OR_RETURN(model.sampling_defaults, ReadCheckpointDefaults(folder));
  ASSIGN_OR_RETURN(model.tokenizer, Tokenizer::Load(folder));

  model.chat_template = ChatTemplate::Load(folder, options.chat_template);
  if (absl::Status status = model.chat_template.status(); !status.ok()) {
    if (!options.chat_template.empty()) return status;
    model.chat_template = absl::FailedPreconditionError(absl::StrCat(
        "this model cannot chat, only complete text (see --chat-template): ", status.message()));
    LOG(WARNING) << model.chat_template.status().message();
  }
  if (model.chat_template.ok()) model.output_format = DetectOutputFormat(**model.chat_template);
  model.text_hash = HashText(folder, model);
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
