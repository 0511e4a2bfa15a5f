#include "engine/layers/experts_config.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_cat.h"
#include "engine/layers/gated_mlp.h"

namespace tandem {
namespace {

constexpr int kMaxExpertWidth = 1 << 22;  // Keeps the scratch of all chosen experts within an int.
constexpr int kMaxSharedWidth = 1 << 24;

ExpertScore ReadScore(const Config& config, ExpertScore fallback) {
  static const std::map<std::string, ExpertScore> scores = {
      {"softmax", ExpertScore::kSoftmax},
      {"sigmoid", ExpertScore::kSigmoid},
      {"sqrtsoftplus", ExpertScore::kSqrtSoftplus}};
  const std::string_view key = config.Spelling({"scoring_func", "moe_router_activation_func"});
  if (!config.Has(key)) return fallback;
  const auto score = scores.find(config.String(key, ""));
  if (score != scores.end()) return score->second;
  config.Refuse(key, "softmax, sigmoid and sqrtsoftplus are supported");
  return fallback;
}

Routing ReadRouting(const Config& config, const ExpertsConfig::Defaults& defaults) {
  Routing routing;
  routing.experts = config.IntUpTo(
      config.Spelling({"n_routed_experts", "num_experts", "num_local_experts"}), kMaxExperts);
  const std::string_view groups = config.Spelling({"n_group", "num_expert_group"});
  routing.groups = config.Int(groups, 1);
  const int group_size = routing.experts / routing.groups;
  if (routing.groups > 1 && (routing.experts % routing.groups != 0 || group_size < 2)) {
    config.Refuse(groups, "it must divide the experts into equal groups of two or more");
  }
  routing.chosen_groups = config.IntUpTo("topk_group", routing.groups, routing.groups);
  routing.chosen = config.IntUpTo(
      config.Spelling({"num_experts_per_tok", "num_experts_per_token", "top_k_experts"}),
      std::min(kMaxChosenExperts, routing.chosen_groups * group_size));
  routing.score = ReadScore(config, defaults.score);
  routing.normalize =
      config.Bool(config.Spelling({"norm_topk_prob", "moe_renormalize"}), defaults.normalize);
  routing.scale = config.Positive("routed_scaling_factor", 1);
  if (config.String("topk_method", "noaux_tc") != "noaux_tc") {
    config.Refuse("topk_method", "only noaux_tc is supported");
  }
  return routing;
}

}  // namespace

ExpertsConfig ExpertsConfig::Read(const Config& config, const Defaults& defaults) {
  ExpertsConfig experts = {
      .hidden = config.IntUpTo("hidden_size", kMaxExpertWidth),
      .width = config.IntUpTo(defaults.width_key, kMaxExpertWidth),
      .routing = ReadRouting(config, defaults),
      .activation = ReadActivation(config),
      .selection_bias = defaults.selection_bias,
      .shared_width = config.Int("shared_expert_intermediate_size", 0, 0),
      .latent = config.IntUpTo("routed_expert_hidden_size", kMaxExpertWidth, 0)};
  experts.shared_gate = experts.shared_width > 0;
  if (!experts.shared_gate) {
    experts.shared_width =
        experts.width * config.IntUpTo(config.Spelling({"n_shared_experts", "num_shared_experts"}),
                                       kMaxSharedWidth / experts.width, 0, 0);
  }
  if (experts.latent > 0 && config.Bool("latent_moe_use_norm", false)) {
    experts.latent_norm_epsilon = config.Positive("rms_norm_eps");
  }
  return experts;
}

std::vector<bool> ReadQwenRoutedLayers(const Config& config, int layers) {
  const int step = config.Int("decoder_sparse_step", 1);
  const std::vector<int> unrouted = config.Ints("mlp_only_layers");
  std::vector<bool> routes(layers);
  for (int index = 0; index < layers; ++index) {
    routes[index] = (index + 1) % step == 0 && std::ranges::count(unrouted, index) == 0;
  }
  return routes;
}

}  // namespace tandem
