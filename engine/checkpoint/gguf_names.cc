#include "engine/checkpoint/gguf_names.h"

#include <nlohmann/json.hpp>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_split.h"
#include "proto/model_files/gguf/config.h"

namespace tandem {
namespace {

constexpr size_t kMaxGgufViews = 1 << 18;

using GgufModules = std::map<std::string_view, std::string_view>;

// transformers' name for a module, or nothing. In a layer it follows "model.layers.N.".
std::string_view GgufModuleName(std::string_view module, bool in_layer, const GgufFamily& family) {
  static const GgufModules outer = {
      {"token_embd", "model.embed_tokens"}, {"output_norm", "model.norm"}, {"output", "lm_head"}};
  static const GgufModules layer = {{"attn_norm", "input_layernorm"},
                                    {"attn_q", "self_attn.q_proj"},
                                    {"attn_k", "self_attn.k_proj"},
                                    {"attn_v", "self_attn.v_proj"},
                                    {"attn_output", "self_attn.o_proj"},
                                    {"attn_q_norm", "self_attn.q_norm"},
                                    {"attn_k_norm", "self_attn.k_norm"},
                                    {"ffn_norm", "post_attention_layernorm"},
                                    {"ffn_gate", "mlp.gate_proj"},
                                    {"ffn_up", "mlp.up_proj"},
                                    {"ffn_down", "mlp.down_proj"},
                                    {"ffn_gate_inp", "mlp.gate"},
                                    // These follow "mlp.experts.E.".
                                    {"ffn_gate_exps", "gate_proj"},
                                    {"ffn_up_exps", "up_proj"},
                                    {"ffn_down_exps", "down_proj"}};
  static const GgufModules gemma = {{"post_attention_norm", "post_attention_layernorm"},
                                    {"ffn_norm", "pre_feedforward_layernorm"},
                                    {"post_ffw_norm", "post_feedforward_layernorm"}};
  if (in_layer && family.gemma_norms && gemma.contains(module)) return gemma.at(module);
  const GgufModules& names = in_layer ? layer : outer;
  return names.contains(module) ? names.at(module) : "";
}

}  // namespace

absl::StatusOr<std::map<std::string, GgufView>> NameGgufTensors(const GgufModel& model) {
  ASSIGN_OR_RETURN(const GgufFamily family, GgufFamily::Of(model));
  ASSIGN_OR_RETURN(const Json config, ConfigOfGguf(model));
  std::map<std::string, GgufView> views;
  for (const auto& [name, tensor] : model.tensors) {
    if (name == kRopeDivisorsTensor) continue;
    // MODULE.weight, or blk.N.MODULE.weight; and the same with bias.
    const std::vector<std::string_view> words = absl::StrSplit(name, '.');
    const bool in_layer = words.size() == 4 && words[0] == "blk";
    const std::string_view module = words[in_layer ? 2 : 0];
    const std::string_view theirs = GgufModuleName(module, in_layer, family);
    const bool stacked = module.ends_with("_exps");
    if (theirs.empty() || (!in_layer && words.size() != 2)) {
      return model.Refuse("tensor ", name, " is not supported");
    }
    if (stacked ? tensor.shape.size() != 3 : tensor.shape.size() > 2) {
      return model.Refuse("tensor ", name, " cannot have ", tensor.shape.size(), " dimensions");
    }
    const std::string prefix = in_layer ? absl::StrCat("model.layers.", words[1], ".") : "";
    const std::string ending = absl::StrCat(theirs, ".", words.back());
    GgufView view = {&tensor, tensor.shape};
    if (family.interleaved_heads && (module == "attn_q" || module == "attn_k")) {
      view.interleaved_head = config["head_dim"];
    }
    if (family.gemma_norms && module.ends_with("_norm")) view.added = 1;
    if (!stacked) {
      views.emplace(prefix + ending, view);
      continue;
    }
    if (views.size() + tensor.shape[0] > kMaxGgufViews) {
      return model.Refuse("its experts have more than ", kMaxGgufViews, " matrices in all");
    }
    view.shape.erase(view.shape.begin());
    for (int64_t expert = 0; expert < tensor.shape[0]; ++expert) {
      view.first_row = expert * view.shape[0];
      views.emplace(absl::StrCat(prefix, "mlp.experts.", expert, ".", ending), view);
    }
  }
  return views;
}

}  // namespace tandem
