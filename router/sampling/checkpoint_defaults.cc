#include "router/sampling/checkpoint_defaults.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "proto/runtime/files.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;

// Old versions of transformers wrote this default of theirs into every config.
constexpr uint32_t kPlaceholderMaxLength = 20;

// A setting of transformers' that Tandem does not implement, and the value that turns it off.
struct Unsupported {
  const char* key;
  double off = 0;
};
constexpr Unsupported kUnsupported[] = {
    {"constraints"},
    {"dola_layers"},
    {"encoder_no_repeat_ngram_size"},
    {"encoder_repetition_penalty", 1},
    {"epsilon_cutoff"},
    {"eta_cutoff"},
    {"exponential_decay_length_penalty"},
    {"force_words_ids"},
    {"forced_bos_token_id", -1},
    {"forced_decoder_ids"},
    {"forced_eos_token_id", -1},
    {"guidance_scale", 1},
    {"max_time"},
    {"min_length"},
    {"no_repeat_ngram_size"},
    {"num_beam_groups", 1},
    {"num_beams", 1},
    {"penalty_alpha"},
    {"sequence_bias"},
    {"token_healing"},
    {"top_h"},
    {"typical_p", 1},
    {"watermarking_config"},
};

// Typed access to the file. It records the first error, and the values that were asked for.
class GenerationConfig {
 public:
  static absl::StatusOr<GenerationConfig> Read(const fs::path& folder) {
    GenerationConfig config;
    std::error_code ignored;
    config.file_ = folder / "generation_config.json";
    if (!fs::exists(config.file_, ignored)) config.file_ = folder / "config.json";
    ASSIGN_OR_RETURN(config.json_, ReadOptionalJsonObject(config.file_));
    return config;
  }

  // Null if it is absent.
  Json Value(const char* key) {
    Json value = json_.value(key, Json());
    if (!value.is_null()) used_[key] = value;
    return value;
  }

  float Number(const char* key, float neutral) {
    const Json value = Value(key);
    if (value.is_number() && !std::isnan(value.get<double>())) return value.get<float>();
    if (!value.is_null()) Refuse(key, " must be a number");
    return neutral;
  }

  // Nothing if it is absent or infinite.
  std::optional<uint32_t> Length(const char* key) {
    const Json value = Value(key);
    if (value.is_null() || (value.is_number() && value > INT_MAX)) return std::nullopt;
    if (IsCount(value)) return value.get<uint32_t>();
    Refuse(key, " must be an integer, 0 or more");
    return std::nullopt;
  }

  // `list` is the value of `key`, or a part of it.
  std::vector<TokenId> Tokens(const char* key, const Json& list) {
    if (list.is_null()) return {};
    if (list.is_array() && std::all_of(list.begin(), list.end(), IsCount)) return list;
    Refuse(key, " must hold lists of token ids");
    return {};
  }

  template <class... Parts>
  void Refuse(const Parts&... parts) {
    status_.Update(absl::InvalidArgumentError(absl::StrCat(file_.string(), ": ", parts...)));
  }

  const absl::Status& status() const { return status_; }
  const Json& used() const { return used_; }

 private:
  static bool IsCount(const Json& value) {
    const double number = value.is_number() ? value.get<double>() : -1;
    return number >= 0 && number <= INT_MAX && number == std::floor(number);
  }

  fs::path file_;
  Json json_;
  Json used_ = Json::object();
  absl::Status status_;
};

SamplingSettings ReadSampling(GenerationConfig& config) {
  SamplingSettings settings = {
      .temperature = config.Number("temperature", 1),
      .top_k = static_cast<uint32_t>(std::clamp(config.Number("top_k", 0), 0.0F, 1e9F)),
      .top_p = config.Number("top_p", 1),
      .min_p = config.Number("min_p", 0),
      .penalties = {.repeat = config.Number("repetition_penalty", 1),
                    .frequency = config.Number("frequency_penalty", 0),
                    .presence = config.Number("presence_penalty", 0),
                    .include_prompt = true}};
  if (config.Value("do_sample") == false) settings.temperature = 0;
  if (const auto problem = FindInvalidSetting(settings, 0)) config.Refuse(*problem);
  return settings;
}

// A token that the model lacks cannot be drawn, so a rule about it is dropped.
TokenRules ReadRules(GenerationConfig& config, int vocab_size, std::span<const TokenId> ends) {
  TokenRules rules = {.vocab_size = vocab_size};
  for (const auto& [key, until] :
       {std::pair{"suppress_tokens", UINT32_MAX}, {"begin_suppress_tokens", 1U}}) {
    for (const TokenId token : config.Tokens(key, config.Value(key))) {
      if (token < vocab_size) rules.early_bans.push_back({token, until});
    }
  }
  for (const Json& word : config.Value("bad_words_ids")) {
    std::vector<TokenId> tokens = config.Tokens("bad_words_ids", word);
    if (tokens.empty() || std::ranges::max(tokens) >= vocab_size) continue;
    // transformers does not let this setting ban an end token.
    if (tokens.size() == 1 && std::ranges::count(ends, tokens[0]) > 0) continue;
    rules.banned_sequences.push_back(std::move(tokens));
  }
  return rules;
}

OutputDefaults ReadOutput(GenerationConfig& config, int vocab_size, std::span<const TokenId> ends) {
  OutputDefaults defaults = {.rules = ReadRules(config, vocab_size, ends),
                             .min_tokens = config.Length("min_new_tokens").value_or(0),
                             .max_tokens = config.Length("max_new_tokens"),
                             .max_length = config.Length("max_length")};
  if (defaults.max_length == kPlaceholderMaxLength) defaults.max_length.reset();
  // Iterating gives a list's items, a lone string itself, and nothing for null.
  for (const Json& stop : config.Value("stop_strings")) {
    if (stop.is_string()) {
      defaults.stop_strings.push_back(stop);
    } else {
      config.Refuse("stop_strings must be a string or a list of strings");
    }
  }
  return defaults;
}

void RefuseUnsupported(GenerationConfig& config) {
  for (const auto [key, off] : kUnsupported) {
    const Json value = config.Value(key);
    if (value.empty() || value == false || value == off) continue;
    config.Refuse(key, " is ", value.dump(-1, ' ', true).substr(0, 200),
                  ", which would change the output and is not supported; remove it from the file");
  }
}

}  // namespace

absl::StatusOr<SamplingSettings> ReadCheckpointDefaults(const fs::path& folder) {
  ASSIGN_OR_RETURN(GenerationConfig config, GenerationConfig::Read(folder));
  SamplingSettings settings = ReadSampling(config);
  RETURN_IF_ERROR(config.status());
  return settings;
}

absl::StatusOr<OutputDefaults> ReadOutputDefaults(const fs::path& folder, int vocab_size,
                                                  std::span<const TokenId> end_tokens) {
  ASSIGN_OR_RETURN(GenerationConfig config, GenerationConfig::Read(folder));
  RefuseUnsupported(config);
  OutputDefaults defaults = ReadOutput(config, vocab_size, end_tokens);
  RETURN_IF_ERROR(config.status());
  return defaults;
}

absl::StatusOr<std::string> DumpCheckpointDefaults(const fs::path& folder) {
  ASSIGN_OR_RETURN(GenerationConfig config, GenerationConfig::Read(folder));
  ReadSampling(config);
  ReadOutput(config, /*vocab_size=*/0, /*ends=*/{});
  return config.used().dump();
}

}  // namespace tandem
