#include "proto/model_files/gguf/config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_join.h"
#include "proto/model_files/gguf/tokenizer.h"

namespace tandem {
namespace {

constexpr auto kGgufFamilies = std::to_array<GgufFamily>({
    {"gemma3", "Gemma3ForCausalLM", "gemma3_text", false, /*gemma_norms=*/true},
    {"llama", "LlamaForCausalLM", "llama", /*interleaved_heads=*/true},
    {"qwen2", "Qwen2ForCausalLM", "qwen2"},
    {"qwen3", "Qwen3ForCausalLM", "qwen3"},
    {"qwen3moe", "Qwen3MoeForCausalLM", "qwen3_moe"},
    {"smollm3", "SmolLM3ForCausalLM", "smollm3", /*interleaved_heads=*/true},
});

constexpr int kMaxGgufLayers = 1 << 12;
constexpr int kMaxGgufSize = 1 << 26;
constexpr int kGemma27bLayers = 62;

// Reads the keys that start with the architecture's name. Like Config, it gives a harmless value
// for a wrong one, and keeps the first error.
class GgufSettings {
 public:
  GgufSettings(const GgufModel& model, std::string_view family)
      : model_(model), prefix_(absl::StrCat(family, ".")) {}

  // Null if it is absent.
  Json Take(std::string_view name) {
    const std::string& key = *taken_.insert(absl::StrCat(prefix_, name)).first;
    Json value = model_.metadata.Value(key);
    if (value.is_number() && !std::isfinite(value.get<double>())) Refuse(name, "give a number");
    return value;
  }

  int Size(std::string_view name, std::optional<int> fallback = {}, int most = kMaxGgufSize) {
    const Json value = Take(name);
    if (value.is_null() && fallback) return *fallback;
    if (value.is_number_integer() && value.get<double>() >= 1 && value.get<double>() <= most) {
      return value.get<int>();
    }
    Refuse(name, absl::StrCat("it must be one integer from 1 to ", most));
    return 1;
  }

  // Leaves `key` out of `object` if the setting is absent.
  void Copy(std::string_view name, Json& object, const char* key) {
    if (Json value = Take(name); !value.is_null()) object[key] = std::move(value);
  }

  // A list of one flag for each layer. A number n, or else `period`, makes each nth flag false.
  std::vector<bool> Pattern(std::string_view name, int layers, int period) {
    const Json list = Take(name);
    const bool is_list = list.is_array() && list.size() == layers;
    if (!is_list) period = Size(name, period);
    std::vector<bool> flags(layers);
    for (int layer = 0; layer < layers; ++layer) {
      flags[layer] = is_list ? IsOn(list[layer]) : (layer + 1) % period != 0;
    }
    return flags;
  }

  void Refuse(std::string_view name, std::string_view reason) {
    if (status_.ok()) status_ = model_.RefuseKey(absl::StrCat(prefix_, name), reason);
  }

  // Refuses any setting that is on and was not taken.
  absl::Status Finish() {
    for (const std::string& key : model_.metadata.KeysStartingWith(prefix_)) {
      if (taken_.contains(key) || !IsOn(model_.metadata.Value(key))) continue;
      Refuse(key.substr(prefix_.size()), "that setting is not supported");
    }
    return status_;
  }

  static bool IsOn(const Json& value) { return !value.is_null() && value != 0 && value != false; }

 private:
  const GgufModel& model_;
  const std::string prefix_;
  std::set<std::string> taken_;
  absl::Status status_;
};

void AddGgufSizes(GgufSettings& settings, Json& config) {
  const int hidden = settings.Size("embedding_length");
  const int heads = settings.Size("attention.head_count");
  const int head_dim = settings.Size("attention.key_length", hidden / heads);
  config["hidden_size"] = hidden;
  config["intermediate_size"] = settings.Size("feed_forward_length");
  config["num_hidden_layers"] = settings.Size("block_count", {}, kMaxGgufLayers);
  config["num_attention_heads"] = heads;
  config["num_key_value_heads"] = settings.Size("attention.head_count_kv", heads);
  config["head_dim"] = head_dim;
  config["max_position_embeddings"] = settings.Size("context_length");
  for (const char* name : {"attention.value_length", "rope.dimension_count"}) {
    if (settings.Size(name, head_dim) == head_dim) continue;
    settings.Refuse(name, absl::StrCat("it must be the size of a head, ", head_dim));
  }
  constexpr std::string_view kEpsilon = "attention.layer_norm_rms_epsilon";
  config["rms_norm_eps"] = settings.Take(kEpsilon);
  if (!config["rms_norm_eps"].is_number()) settings.Refuse(kEpsilon, "it must be a number");
  settings.Copy("attention.causal", config, "is_causal");
  for (const char* idle : {"vocab_size", "tensor_data_layout", "rope.scaling.finetuned"}) {
    settings.Take(idle);
  }
}

void AddGgufRope(GgufSettings& settings, Json& config) {
  config["rope_theta"] = 10000;
  settings.Copy("rope.freq_base", config, "rope_theta");
  Json scaling = {{"rope_type", "linear"}};
  settings.Copy("rope.scaling.type", scaling, "rope_type");
  settings.Copy("rope.scale_linear", scaling, "factor");  // Its name in early files.
  settings.Copy("rope.scaling.factor", scaling, "factor");
  settings.Copy("rope.scaling.original_context_length", scaling,
                "original_max_position_embeddings");
  const Json type = scaling["rope_type"];
  if (type == "yarn") {
    settings.Copy("rope.scaling.yarn_attn_factor", scaling, "attention_factor");
    settings.Copy("rope.scaling.yarn_beta_fast", scaling, "beta_fast");
    settings.Copy("rope.scaling.yarn_beta_slow", scaling, "beta_slow");
    settings.Copy("rope.scaling.yarn_truncate", scaling, "truncate");
  } else if (type != "linear" && type != "none") {
    settings.Refuse("rope.scaling.type", "none, linear and yarn are supported");
  }
  const Json factor = scaling.value("factor", Json());
  if (type != "none" && GgufSettings::IsOn(factor) && factor != 1) config["rope_scaling"] = scaling;
}

// GGUF has no key for these. The tensors that are present decide.
void AddWhatTensorsImply(const GgufModel& model, Json& config) {
  const auto embedding = model.tensors.find("token_embd.weight");
  config["vocab_size"] = embedding != model.tensors.end()
                             ? embedding->second.shape.front()
                             : std::ssize(model.metadata.Strings("tokenizer.ggml.tokens"));
  config["tie_word_embeddings"] = !model.tensors.contains("output.weight");
  config["attention_bias"] = model.tensors.contains("blk.0.attn_q.bias");
  config["mlp_bias"] = model.tensors.contains("blk.0.ffn_up.bias");
}

void AddGemma3Settings(GgufSettings& settings, Json& config) {
  const int layers = config["num_hidden_layers"];
  // The file does not say how queries are scaled. Only the 27B model has a rule of its own.
  const int hidden_per_head =
      config["hidden_size"].get<int>() / config["num_attention_heads"].get<int>();
  const int head_dim = config["head_dim"];
  config["query_pre_attn_scalar"] = layers == kGemma27bLayers ? hidden_per_head : head_dim;
  config["hidden_activation"] = "gelu_pytorch_tanh";
  config["rope_local_base_freq"] = 10000;
  settings.Copy("rope.freq_base_swa", config, "rope_local_base_freq");
  if (const Json cap = settings.Take("final_logit_softcapping"); GgufSettings::IsOn(cap)) {
    config["final_logit_softcapping"] = cap;
  }
  const bool has_window = GgufSettings::IsOn(settings.Take("attention.sliding_window"));
  if (has_window) config["sliding_window"] = settings.Size("attention.sliding_window");
  for (const bool slides : settings.Pattern("attention.sliding_window_pattern", layers, 6)) {
    config["layer_types"].push_back(has_window && slides ? "sliding_attention" : "full_attention");
  }
}

void AddSmolLm3Settings(GgufSettings& settings, Json& config) {
  const int layers = config["num_hidden_layers"];
  // Despite its name, transformers' list has 1 for a layer with RoPE.
  for (const bool rotates : settings.Pattern("attention.rope_pattern", layers, 4)) {
    config["no_rope_layers"].push_back(rotates ? 1 : 0);
  }
}

void AddQwen3MoeSettings(GgufSettings& settings, Json& config) {
  config["num_experts"] = settings.Size("expert_count");
  config["num_experts_per_tok"] = settings.Size("expert_used_count");
  config["moe_intermediate_size"] = settings.Size("expert_feed_forward_length");
  config["norm_topk_prob"] = true;
}

// GGUF calls Mixtral a Llama with experts.
void AddMixtralSettings(GgufSettings& settings, Json& config) {
  if (!GgufSettings::IsOn(settings.Take("expert_count"))) return;
  config["architectures"][0] = "MixtralForCausalLM";
  config["model_type"] = "mixtral";
  config["num_local_experts"] = settings.Size("expert_count");
  config["num_experts_per_tok"] = settings.Size("expert_used_count");
}

void AddGgufSamplingDefaults(const GgufHeader& metadata, Json& config) {
  for (const auto& [name, key] : {std::pair{"temp", "temperature"},
                                  {"top_k", "top_k"},
                                  {"top_p", "top_p"},
                                  {"min_p", "min_p"},
                                  {"penalty_repeat", "repetition_penalty"}}) {
    const Json value = metadata.Value(absl::StrCat("general.sampling.", name));
    if (!value.is_null()) config[key] = value;
  }
}

}  // namespace

absl::StatusOr<GgufFamily> GgufFamily::Of(const GgufModel& model) {
  // A LoRA adapter names the architecture of the model that it is for.
  if (const Json type = model.metadata.Value("general.type"); !type.is_null() && type != "model") {
    return model.RefuseKey("general.type", "give the file of a whole model");
  }
  const Json name = model.metadata.Value("general.architecture");
  std::vector<std::string_view> known;
  for (const GgufFamily& family : kGgufFamilies) {
    if (name == family.name) return family;
    known.push_back(family.name);
  }
  return model.RefuseKey("general.architecture",
                         absl::StrCat("GGUF files are read for ", absl::StrJoin(known, ", "),
                                      "; for another family, get its safetensors release"));
}

absl::StatusOr<Json> ConfigOfGguf(const GgufModel& model) {
  ASSIGN_OR_RETURN(const GgufFamily family, GgufFamily::Of(model));
  Json config = {{"architectures", Json::array({family.architecture})},
                 {"model_type", family.model_type}};
  GgufSettings settings(model, family.name);
  AddGgufSizes(settings, config);
  AddGgufRope(settings, config);
  if (family.name == "gemma3") AddGemma3Settings(settings, config);
  if (family.name == "llama") AddMixtralSettings(settings, config);
  if (family.name == "smollm3") AddSmolLm3Settings(settings, config);
  if (family.name == "qwen3moe") AddQwen3MoeSettings(settings, config);
  RETURN_IF_ERROR(settings.Finish());
  AddWhatTensorsImply(model, config);
  AddGgufSamplingDefaults(model.metadata, config);
  ASSIGN_OR_RETURN(config["eos_token_id"], EndTokensOfGguf(model));
  return config;
}

}  // namespace tandem
