#include "engine/models/decoder_layers.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace tandem {

absl::StatusOr<ResidualReader> ResidualReader::Load(WeightLoader& loader, const DecoderSpec& spec,
                                                    const std::string& mix,
                                                    const std::string& norm) {
  ResidualReader reader;
  if (spec.block_layers > 0) {
    ASSIGN_OR_RETURN(reader.mix, DepthMix::Load(loader, mix, spec.hidden, spec.norm_epsilon));
  }
  ASSIGN_OR_RETURN(reader.norm,
                   RmsNorm::Load(loader, norm, spec.hidden, spec.norm_epsilon, spec.norm_offset));
  return reader;
}

void ResidualReader::Read(Pass pass, const Depths& depths, Tensor out) const {
  const Tensor mixed = Mixed(pass, depths);
  norm.Into(pass, mixed, out);
}

void ResidualReader::AddAndRead(const Pass& pass, Tensor update, const Depths& depths,
                                Tensor out) const {
  if (mix) {
    pass.backend.Add(update, depths.sum());
    Read(pass, depths, out);
  } else {
    pass.backend.AddAndNorm(update, depths.sum(), norm.weight.values, norm.epsilon, out);
  }
}

absl::StatusOr<DecoderLayers> DecoderLayers::Load(const ModelSource& source,
                                                  const DecoderSpec& spec) {
  DecoderLayers stack;
  stack.selected_ = spec.selected;
  if (spec.rotary) {
    ASSIGN_OR_RETURN(stack.rotation_, RotationTable::Load(source.loader, *spec.rotary));
  }
  for (int index = 0; index < std::ssize(spec.layers); ++index) {
    source.Enter(index);
    ASSIGN_OR_RETURN(stack.layers_.emplace_back(), LoadLayer(source, spec, index));
  }
  bool needs_selection = false;
  for (int index = std::ssize(spec.layers) - 1; index >= 0 && spec.selected > 0; --index) {
    const auto* latent = std::get_if<LatentAttentionConfig>(&spec.layers[index].attention);
    if (latent != nullptr) needs_selection = !latent->indexer;
    stack.layers_[index].needs_selection = needs_selection;
  }
  return stack;
}

absl::StatusOr<DecoderLayers::Layer> DecoderLayers::LoadLayer(const ModelSource& source,
                                                              const DecoderSpec& spec, int index) {
  const LayerSpec& own = spec.layers[index];
  const std::string name = absl::StrCat(spec.prefix, spec.layers_module, ".", index, ".");
  Layer layer = {.starts_block = spec.block_layers > 0 && index % spec.block_layers == 0};
  ASSIGN_OR_RETURN(layer.attention_input,
                   ResidualReader::Load(source.loader, spec, name + "self_attention_res",
                                        name + "input_layernorm"));
  const std::string attention = name + own.attention_module;
  if (const auto* plain = std::get_if<AttentionConfig>(&own.attention)) {
    ASSIGN_OR_RETURN(layer.attention, Attention::Load(source, attention, *plain));
  } else if (const auto* latent = std::get_if<LatentAttentionConfig>(&own.attention)) {
    ASSIGN_OR_RETURN(layer.attention, LatentAttention::Load(source, attention, *latent));
  } else {
    const auto& delta = std::get<DeltaAttentionConfig>(own.attention);
    ASSIGN_OR_RETURN(layer.attention, DeltaAttention::Load(source, attention, delta));
  }

  ASSIGN_OR_RETURN(layer.mlp_input, ResidualReader::Load(source.loader, spec, name + "mlp_res",
                                                         name + "post_attention_layernorm"));
  const std::string mlp = name + own.mlp_module;
  if (const auto* experts = std::get_if<ExpertsConfig>(&own.mlp)) {
    ASSIGN_OR_RETURN(layer.mlp, Experts::Load(source.loader, source.ranks, mlp, *experts));
  } else {
    const auto& dense = std::get<MlpConfig>(own.mlp);
    ASSIGN_OR_RETURN(layer.mlp, GatedMlp::Load(source.loader, source.ranks, mlp, dense));
  }
  return layer;
}

absl::Status DecoderLayers::Forward(Depths& depths, Pass pass, std::optional<Slice> wanted) const {
  Positions positions;
  if (rotation_) positions.rotation = rotation_->At(pass);
  const Tensor selection = selected_ > 0 ? pass.Take(selected_) : Tensor();
  positions.selection = Selection::In(selection);
  const int first = pass.stage.first_layer;
  const int end = pass.stage.End(layers_.size());
  if (!pass.stage.is_first()) {
    for (int index = 0; index < first; ++index) {
      if (layers_[index].starts_block) depths.Deepen();
    }
    for (const Tensor values : Carried(first, depths, selection)) {
      RETURN_IF_ERROR(pass.handoff->Take(values));
    }
  }
  const Tensor x = pass.TakeOperand(depths.sum().columns);  // The input of the next sublayer.
  layers_[first].attention_input.Read(pass, depths, x);

  for (int index = first; index < end; ++index) {
    const Layer& layer = layers_[index];
    if (layer.starts_block) depths.StartBlock(pass.backend);
    Pass attention_pass = pass;
    ASSIGN_OR_RETURN(const Tensor attended, Attend(layer, attention_pass, x, positions));
    layer.mlp_input.AddAndRead(attention_pass, attended, depths, x);

    if (index + 1 < end) {
      Pass mlp_pass = pass;
      ASSIGN_OR_RETURN(const Tensor fed, FeedForward(layer, mlp_pass, x));
      layers_[index + 1].attention_input.AddAndRead(mlp_pass, fed, depths, x);
    } else {
      RETURN_IF_ERROR(
          AddLastMlp(layer, pass, x, depths.sum(), wanted.value_or(Slice::All(x.rows))));
    }
    pass.ShowOutput(index, depths.sum());
  }
  if (pass.stage.is_last()) return absl::OkStatus();
  for (const Tensor values : Carried(end, depths, selection)) pass.handoff->Give(values);
  return absl::OkStatus();
}

std::vector<Tensor> DecoderLayers::Carried(int layer, const Depths& depths,
                                           Tensor selection) const {
  if (layers_[layer].needs_selection) return {depths.stack(), selection};
  return {depths.stack()};
}

absl::StatusOr<Tensor> DecoderLayers::Attend(const Layer& layer, Pass& pass, Tensor x,
                                             const Positions& positions) {
  absl::StatusOr<Tensor> own;
  if (const auto* plain = std::get_if<Attention>(&layer.attention)) {
    own = plain->OwnColumns(pass, x, positions.rotation);
  } else if (const auto* latent = std::get_if<LatentAttention>(&layer.attention)) {
    own = latent->OwnColumns(pass, x, positions.rotation, positions.selection);
  } else {
    own = std::get<DeltaAttention>(layer.attention).OwnColumns(pass, x);
  }
  return own.ok() ? pass.Join(*own, x.columns) : own;
}

absl::StatusOr<Tensor> DecoderLayers::FeedForward(const Layer& layer, Pass& pass, Tensor x) {
  const auto own_columns = [&](const auto& mlp) { return mlp.OwnColumns(pass, x); };
  ASSIGN_OR_RETURN(const Tensor own, std::visit(own_columns, layer.mlp));
  return pass.Join(own, x.columns);
}

absl::Status DecoderLayers::AddLastMlp(const Layer& layer, Pass pass, Tensor x, Tensor sum,
                                       Slice wanted) {
  // Adapters go by a row's place in the pass, and every row's experts may be reported.
  if (pass.adapters != nullptr || std::holds_alternative<Experts>(layer.mlp)) {
    wanted = Slice::All(x.rows);
  }
  if (wanted.count == 0) return absl::OkStatus();
  pass.scratch.rows = wanted.count;
  ASSIGN_OR_RETURN(const Tensor fed, FeedForward(layer, pass, x.Rows(wanted.first, wanted.count)));
  pass.backend.Add(fed, sum.Rows(wanted.first, wanted.count));
  return absl::OkStatus();
}

void DecoderLayers::Replay(const Pass& pass) const {
  for (int index = pass.stage.first_layer; index < pass.stage.End(layers_.size()); ++index) {
    const auto* delta = std::get_if<DeltaAttention>(&layers_[index].attention);
    if (delta != nullptr) delta->Replay(pass);
  }
}

void DecoderLayers::StoreContext(Tensor context, Pass pass) const {
  const Tensor rotation = rotation_->At(pass);
  for (const Layer& layer : layers_) {
    std::get<Attention>(layer.attention).StoreContext(context, rotation, pass);
  }
}

}  // namespace tandem
