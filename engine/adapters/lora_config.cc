#include "engine/adapters/lora_config.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "kernels/ops/adapters.h"

namespace tandem {
namespace {

constexpr int kPeftDefault = 8;  // Of both r and lora_alpha.
constexpr char kMergeInstead[] =
    "only plain LoRA is supported, so merge this adapter into its base instead";

// Those that are read here, and those that have no effect on a trained adapter. PEFT turns each
// of its variants on by a flag, a list or an object, so any other key must hold none of those. A
// variant that is new to us then cannot pass unnoticed.
constexpr auto kPlainLoraKeys = std::to_array<std::string_view>(
    {"alpha_pattern", "auto_mapping", "corda_config", "ensure_weight_tying", "eva_config",
     "exclude_modules", "fan_in_fan_out", "inference_mode", "init_lora_weights", "layers_pattern",
     "layers_to_transform", "loftq_config", "rank_pattern", "runtime_config", "target_modules",
     "use_rslora"});

// The other ways to start also change the base's weights, on which the adapter then counts.
constexpr auto kPlainInitializations =
    std::to_array<std::string_view>({"gaussian", "eva", "orthogonal", "mica", "nora"});

void RefuseVariants(const Config& config) {
  if (config.String("peft_type", "LORA") != "LORA") {
    config.Refuse("peft_type", R"(it must be "LORA"; merge any other adapter into its base)");
  }
  if (config.String("bias", "none") != "none") config.Refuse("bias", kMergeInstead);
  if (config.IsString("init_lora_weights") &&
      std::ranges::count(kPlainInitializations, config.String("init_lora_weights", "")) == 0) {
    config.Refuse("init_lora_weights",
                  "such an adapter needs altered base weights; save it with "
                  "path_initial_model_for_weight_conversion, or merge it");
  }
  for (const std::string& key : config.Keys()) {
    if (std::ranges::count(kPlainLoraKeys, key) == 0 && config.IsTurnedOn(key)) {
      config.Refuse(key, kMergeInstead);
    }
  }
}

// The modules whose whole names `expression` matches. An error is that of `key`.
ModuleNames WholeMatches(const Config& config, std::string_view key, std::string_view expression) {
  ModuleNames modules;
  if (!modules.Add(absl::StrCat("re:(?:", expression, ")$"))) {
    config.Refuse(key, "the regular expression is malformed");
  }
  return modules;
}

// The first number among the parts of a module's name, or -1.
int LayerOfModule(std::string_view module) {
  for (const std::string_view part : absl::StrSplit(module, '.')) {
    if (int layer = 0; absl::SimpleAtoi(part, &layer)) return layer;
  }
  return -1;
}

}  // namespace

LoraConfig::Targets LoraConfig::Targets::Read(const Config& config, std::string_view key) {
  if (!config.IsString(key)) return {.given = config.Has(key), .endings = config.Strings(key)};
  const std::string expression = config.String(key, "");
  if (expression == "all-linear") return {};
  return {.given = true, .expression = WholeMatches(config, key, expression)};
}

bool LoraConfig::Targets::Contains(std::string_view module) const {
  const auto matches = [&](const std::string& ending) {
    return module == ending || module.ends_with("." + ending);
  };
  return std::ranges::any_of(endings, matches) || expression.Contains(module);
}

absl::StatusOr<LoraConfig> LoraConfig::Read(const std::filesystem::path& file) {
  ASSIGN_OR_RETURN(const Config config, Config::Read(file));
  RefuseVariants(config);
  LoraConfig lora;
  lora.targets_ = Targets::Read(config, "target_modules");
  lora.excluded_ = Targets::Read(config, "exclude_modules");
  constexpr std::string_view kLayers = "layers_to_transform";
  lora.layers_ = config.IsNumber(kLayers) ? std::vector{config.Int(kLayers, {}, /*min=*/0)}
                                          : config.Ints(kLayers);
  lora.rank_stabilized_ = config.Bool("use_rslora", false);

  // A pattern's key matches a whole name, or its tail after a dot.
  const auto matching = [](const Config& pattern, const std::string& key) {
    return WholeMatches(pattern, key, absl::StrCat(R"((?:.*\.)?(?:)", key, ")"));
  };
  lora.ranks_.usual = config.IntUpTo("r", kMaxAdapterRank, kPeftDefault);
  const Config ranks = config.Child("rank_pattern");
  for (const std::string& key : ranks.Keys()) {
    lora.ranks_.exceptions.emplace_back(matching(ranks, key),
                                        ranks.IntUpTo(key, kMaxAdapterRank, {}, /*min=*/0));
  }
  lora.alphas_.usual = config.Number("lora_alpha", kPeftDefault);
  const Config alphas = config.Child("alpha_pattern");
  for (const std::string& key : alphas.Keys()) {
    lora.alphas_.exceptions.emplace_back(matching(alphas, key), alphas.Number(key));
  }
  RETURN_IF_ERROR(config.status());
  return lora;
}

std::string_view LoraConfig::KeyThatLeavesOut(std::string_view module) const {
  if (excluded_.Contains(module)) return "exclude_modules";
  if (targets_.given && !targets_.Contains(module)) return "target_modules";
  const bool in_layers = layers_.empty() || std::ranges::count(layers_, LayerOfModule(module)) > 0;
  const bool named_whole = std::ranges::count(targets_.endings, module) > 0;
  return in_layers || named_whole ? "" : "layers_to_transform";
}

float LoraConfig::ScaleOf(std::string_view module) const {
  const double rank = RankOf(module);
  return static_cast<float>(alphas_.Of(module) / (rank_stabilized_ ? std::sqrt(rank) : rank));
}

}  // namespace tandem
