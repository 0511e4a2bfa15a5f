#include "engine/layers/delta_attention.h"

#include <algorithm>
#include <span>

#include "absl/status/status_macros.h"
#include "proto/sampling/portable_math.h"

namespace tandem {
namespace {

absl::StatusOr<Linear> LoadLinear(WeightLoader& loader, const std::string& name, Slice outputs,
                                  int inputs) {
  return Linear::Load(loader, {{name, outputs}}, inputs, /*bias=*/false);
}

// One value for each head. Kimi K3 pads them with zeros to `padded`.
absl::StatusOr<std::vector<float>> ReadByHead(WeightLoader& loader, const std::string& name,
                                              int heads, int padded) {
  const bool pads = padded > heads && !loader.Has(name, {heads}) && loader.Has(name, {padded});
  ASSIGN_OR_RETURN(std::vector<float> values, loader.ReadFloats(name, {pads ? padded : heads}));
  if (std::any_of(values.begin() + heads, values.end(), [](float value) { return value != 0; })) {
    return absl::InvalidArgumentError(absl::StrCat("tensor ", name, " has ", padded, " values for ",
                                                   heads, " heads; the rest must be zeros"));
  }
  return values;
}

}  // namespace

absl::StatusOr<DeltaAttention> DeltaAttention::Load(const ModelSource& source,
                                                    const std::string& name,
                                                    const DeltaAttentionConfig& config) {
  WeightLoader& loader = source.loader;
  const Communicator& ranks = source.ranks;
  const bool kimi = config.family == DeltaFamily::kKimi;
  DeltaAttention layer;
  layer.config_ = config;
  ASSIGN_OR_RETURN(layer.value_heads_,
                   ranks.Share(kimi ? "linear_attn_config.num_heads" : "linear_num_value_heads",
                               config.shape.value_heads));
  ASSIGN_OR_RETURN(layer.key_heads_,
                   ranks.Share("linear_num_key_heads", config.shape.key_heads, /*replicate=*/true));
  layer.shape_ = config.shape;
  layer.shape_.key_heads = layer.key_heads_.count;
  layer.shape_.value_heads = layer.value_heads_.count;
  RETURN_IF_ERROR(kimi ? layer.LoadKimi(loader, name) : layer.LoadQwen(loader, name));

  const int dim = config.shape.value_dim;
  ASSIGN_OR_RETURN(layer.norm_, RmsNorm::Load(loader, name + (kimi ? ".o_norm" : ".norm"), dim,
                                              config.norm_epsilon));
  ASSIGN_OR_RETURN(layer.output_,
                   OutputLinear::Load(loader, ranks, name + (kimi ? ".o_proj" : ".out_proj"),
                                      config.hidden, layer.value_heads_.whole * dim));
  layer.slot_offset_ =
      source.layout.AddSlotPart(source.backend.recurrent().DeltaStateBytes(layer.shape_));
  layer.record_column_ = source.layout.AddRecordPart(
      layer.qkv_.outputs() + layer.strength_.outputs() + layer.decay_.outputs());
  return layer;
}

// As released, or as transformers names its modules.
absl::Status DeltaAttention::LoadKimi(WeightLoader& loader, const std::string& name) {
  const int hidden = config_.hidden;
  const Slice low_rank = Slice::All(shape_.key_dim);
  const Slice columns = value_heads_.Times(shape_.key_dim);
  const bool module_names = !loader.Has(name + ".q_conv1d") && loader.Has(name + ".conv1d");
  const std::string forget = module_names ? name + ".forget_gate" : name;
  ASSIGN_OR_RETURN(qkv_, Linear::Load(loader, Channels(name, "_proj"), hidden, /*bias=*/false));
  RETURN_IF_ERROR(LoadConvolution(
      loader, module_names ? Channels(name + ".conv1d") : Channels(name, "_conv1d")));
  ASSIGN_OR_RETURN(strength_, LoadLinear(loader, name + ".b_proj", value_heads_, hidden));
  ASSIGN_OR_RETURN(decay_, LoadLinear(loader, forget + ".f_a_proj", low_rank, hidden));
  ASSIGN_OR_RETURN(decay_up_, LoadLinear(loader, forget + ".f_b_proj", columns, low_rank.whole));
  if (config_.full_rank_gate) {
    ASSIGN_OR_RETURN(gate_, LoadLinear(loader, name + ".g_proj", columns, hidden));
  } else {
    ASSIGN_OR_RETURN(gate_, LoadLinear(loader, name + ".g_a_proj", low_rank, hidden));
    ASSIGN_OR_RETURN(gate_up_, LoadLinear(loader, name + ".g_b_proj", columns, low_rank.whole));
  }
  return LoadDecay(loader, forget);
}

absl::Status DeltaAttention::LoadQwen(WeightLoader& loader, const std::string& name) {
  RETURN_IF_ERROR(config_.grouped_projections ? LoadGroupedProjections(loader, name)
                                              : LoadQwenProjections(loader, name));
  RETURN_IF_ERROR(LoadConvolution(loader, Channels(name + ".conv1d")));
  return LoadDecay(loader, name);
}

absl::Status DeltaAttention::LoadQwenProjections(WeightLoader& loader, const std::string& name) {
  const Slice columns = value_heads_.Times(shape_.value_dim);
  return LoadQwenParts(loader, Channels(name + ".in_proj_qkv"),
                       {{name + ".in_proj_b", value_heads_}}, {{name + ".in_proj_a", value_heads_}},
                       {{name + ".in_proj_z", columns}});
}

// Both tensors have a group of rows for each key head. With two value heads for each, a group is
// [q k v v z z] in in_proj_qkvz, and [b b a a] in in_proj_ba.
absl::Status DeltaAttention::LoadGroupedProjections(WeightLoader& loader, const std::string& name) {
  const int groups = key_heads_.whole;
  const int each = value_heads_.whole / groups;
  const int key_dim = shape_.key_dim;
  const int value_dim = shape_.value_dim;
  const int group_rows = 2 * key_dim + 2 * each * value_dim;
  const std::string qkvz = name + ".in_proj_qkvz";
  const std::string ba = name + ".in_proj_ba";

  std::vector<Part> qkv;
  for (const int offset : {0, key_dim}) {
    for (int head = key_heads_.first; head < key_heads_.first + key_heads_.count; ++head) {
      qkv.push_back({qkvz, {groups * group_rows, head * group_rows + offset, key_dim}});
    }
  }
  std::vector<Part> gate;
  std::vector<Part> strength;
  std::vector<Part> decay;
  for (int head = value_heads_.first; head < value_heads_.first + value_heads_.count; ++head) {
    const int value_row = head / each * group_rows + 2 * key_dim + head % each * value_dim;
    qkv.push_back({qkvz, {groups * group_rows, value_row, value_dim}});
    gate.push_back({qkvz, {groups * group_rows, value_row + each * value_dim, value_dim}});
    const int strength_row = head / each * 2 * each + head % each;
    strength.push_back({ba, {2 * value_heads_.whole, strength_row, 1}});
    decay.push_back({ba, {2 * value_heads_.whole, strength_row + each, 1}});
  }
  return LoadQwenParts(loader, qkv, strength, decay, gate);
}

absl::Status DeltaAttention::LoadQwenParts(WeightLoader& loader, const std::vector<Part>& qkv,
                                           const std::vector<Part>& strength,
                                           const std::vector<Part>& decay,
                                           const std::vector<Part>& gate) {
  const auto load = [&](const std::vector<Part>& parts) {
    return Linear::Load(loader, parts, config_.hidden, /*bias=*/false, {.adaptable = true});
  };
  ASSIGN_OR_RETURN(qkv_, load(qkv));
  ASSIGN_OR_RETURN(strength_, load(strength));
  ASSIGN_OR_RETURN(decay_, load(decay));
  ASSIGN_OR_RETURN(gate_, load(gate));
  return absl::OkStatus();
}

std::vector<Part> DeltaAttention::Channels(const std::string& name,
                                           const std::string& suffix) const {
  const Slice keys = key_heads_.Times(shape_.key_dim);
  return {{name + ".q" + suffix, keys},
          {name + ".k" + suffix, keys},
          {name + ".v" + suffix, value_heads_.Times(shape_.value_dim)}};
}

std::vector<Part> DeltaAttention::Channels(const std::string& stacked) const {
  std::vector<Part> parts = Channels("", "");
  int before = 0;
  for (Part& part : parts) {
    const Slice own = part.rows;
    part = {stacked, {config_.shape.channels(), before + own.first, own.count}};
    before += own.whole;
  }
  return parts;
}

// Stored as [channels, 1, taps], and kept as [taps, channels].
absl::Status DeltaAttention::LoadConvolution(WeightLoader& loader, const std::vector<Part>& parts) {
  const int taps = shape_.taps;
  std::vector<float> turned(taps * shape_.channels());
  std::vector<float> stored;
  std::string stored_name;
  int channel = 0;
  for (const Part& part : parts) {
    if (part.name != stored_name) {
      ASSIGN_OR_RETURN(stored,
                       loader.ReadFloats(part.name + ".weight", {part.rows.whole, 1, taps}));
      stored_name = part.name;
    }
    for (int row = part.rows.first; row < part.rows.first + part.rows.count; ++row, ++channel) {
      for (int tap = 0; tap < taps; ++tap) {
        turned[tap * shape_.channels() + channel] = stored[row * taps + tap];
      }
    }
  }
  ASSIGN_OR_RETURN(convolution_, loader.MakeVector(turned));
  return absl::OkStatus();
}

absl::Status DeltaAttention::LoadDecay(WeightLoader& loader, const std::string& name) {
  const int each = shape_.decay_columns() / shape_.value_heads;
  ASSIGN_OR_RETURN(decay_bias_, loader.LoadVector({{name + ".dt_bias", value_heads_.Times(each)}}));
  ASSIGN_OR_RETURN(std::vector<float> values,
                   ReadByHead(loader, name + ".A_log", value_heads_.whole, /*padded=*/each));
  const std::span rates = std::span(values).subspan(value_heads_.first, value_heads_.count);
  for (float& rate : rates) rate = portable::ExpFloat(rate);
  ASSIGN_OR_RETURN(decay_rate_, loader.MakeVector(rates));
  return absl::OkStatus();
}

absl::StatusOr<Tensor> DeltaAttention::OwnColumns(Pass& pass, Tensor x) const {
  const Inputs inputs = {qkv_(pass, x), strength_(pass, x), decay_(pass, x)};
  int column = record_column_;
  for (const Tensor input : {inputs.qkv, inputs.strength, inputs.decay}) {
    pass.Record(input, column);
    column += input.columns;
  }
  Tensor gate = gate_(pass, x);
  if (gate_up_) gate = (*gate_up_)(pass, gate);
  const Tensor attended = pass.Take(shape_.value_columns());
  Attend(pass, inputs, gate, attended);
  return output_(pass, attended);
}

void DeltaAttention::Replay(Pass pass) const {
  int column = record_column_;
  const auto recall = [&](const Linear& source) {
    const Tensor input = pass.Recall(column, source.outputs());
    column += input.columns;
    return input;
  };
  const Inputs inputs = {recall(qkv_), recall(strength_), recall(decay_)};
  Attend(pass, inputs, /*gate=*/{}, /*out=*/{});
}

void DeltaAttention::Attend(Pass pass, const Inputs& inputs, Tensor gate, Tensor out) const {
  const Tensor decay = decay_up_ ? (*decay_up_)(pass, inputs.decay) : inputs.decay;
  pass.backend.recurrent().DeltaAttend(
      {.shape = shape_,
       .qkv = {inputs.qkv},
       .decay = {decay},
       .strength = {inputs.strength},
       .gate = {gate},
       .convolution = {convolution_.values.data, shape_.taps, shape_.channels()},
       .decay_bias = decay_bias_.values,
       .decay_rate = decay_rate_.values,
       .norm = norm_.weight.values,
       .epsilon = norm_.epsilon,
       .lower_bound = config_.lower_bound,
       .silu_gate = config_.family == DeltaFamily::kQwen,
       .state = pass.slots.At(slot_offset_),
       .scratch = pass.Take(shape_.scratch_columns()),
       .out = out});
}

}  // namespace tandem
