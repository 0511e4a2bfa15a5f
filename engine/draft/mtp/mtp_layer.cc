#include "engine/draft/mtp/mtp_layer.h"

#include "absl/status/status_macros.h"

namespace tandem {

absl::StatusOr<MtpLayer> MtpLayer::Load(const ModelSource& source, const DecoderSpec& model,
                                        const MtpSpec& mtp) {
  WeightLoader& loader = source.loader;
  const auto load_norm = [&](const char* module) {
    return RmsNorm::Load(loader, mtp.layer_prefix + module, model.hidden, model.norm_epsilon,
                         model.norm_offset);
  };
  MtpLayer layer;
  layer.selected_ = model.selected;
  layer.shares_selection_ = mtp.shares_selection;
  ASSIGN_OR_RETURN(layer.rotation_, RotationTable::Load(loader, *model.rotary));
  ASSIGN_OR_RETURN(layer.attention_norm_, load_norm("input_layernorm"));
  ASSIGN_OR_RETURN(layer.mlp_norm_, load_norm("post_attention_layernorm"));

  LayerSpec spec = mtp.layer;
  const std::string attention = mtp.layer_prefix + spec.attention_module;
  if (auto* plain = std::get_if<AttentionConfig>(&spec.attention)) {
    plain->stores_context = true;
    plain->shape.skipped_keys = 1;
    ASSIGN_OR_RETURN(layer.attention_, Attention::Load(source, attention, *plain));
  } else {
    auto& latent = std::get<LatentAttentionConfig>(spec.attention);
    latent.skipped_keys = 1;
    ASSIGN_OR_RETURN(layer.attention_, LatentAttention::Load(source, attention, latent));
  }

  const std::string mlp = mtp.layer_prefix + spec.mlp_module;
  if (const auto* dense = std::get_if<MlpConfig>(&spec.mlp)) {
    ASSIGN_OR_RETURN(layer.mlp_, GatedMlp::Load(loader, source.ranks, mlp, *dense));
  } else {
    ASSIGN_OR_RETURN(layer.mlp_,
                     Experts::Load(loader, source.ranks, mlp, std::get<ExpertsConfig>(spec.mlp)));
  }
  return layer;
}

void MtpLayer::StoreContext(Tensor x, Pass pass) const {
  const Tensor rotation = rotation_.At(pass);
  const Tensor input = attention_norm_(pass, x);
  std::visit([&](const auto& attention) { attention.StoreContext(input, rotation, pass); },
             attention_);
}

MtpLayer::Round MtpLayer::StartRound(Pass& pass) const {
  return {.selection = selected_ > 0 ? Selection::In(pass.Take(selected_)) : Selection()};
}

absl::Status MtpLayer::Run(Tensor x, const Round& round, Pass pass) const {
  const Tensor input = attention_norm_(pass, x);
  Pass attention_pass = pass;
  ASSIGN_OR_RETURN(const Tensor own_attended, Attend(attention_pass, input, round));
  ASSIGN_OR_RETURN(const Tensor attended, attention_pass.Join(own_attended, x.columns));
  pass.backend.AddAndNorm(attended, x, mlp_norm_.weight.values, mlp_norm_.epsilon, input);

  const auto own_columns = [&](const auto& mlp) { return mlp.OwnColumns(pass, input); };
  ASSIGN_OR_RETURN(const Tensor own_fed, std::visit(own_columns, mlp_));
  ASSIGN_OR_RETURN(const Tensor fed, pass.Join(own_fed, x.columns));
  pass.backend.Add(fed, x);
  return absl::OkStatus();
}

absl::StatusOr<Tensor> MtpLayer::Attend(Pass& pass, Tensor input, const Round& round) const {
  const Tensor rotation = rotation_.At(pass, /*offset=*/CachePlace(round.step) - round.step);
  if (const auto* plain = std::get_if<Attention>(&attention_)) {
    return plain->OwnColumns(pass, input, rotation);
  }
  const bool only_reads = shares_selection_ && round.step > 0;
  return std::get<LatentAttention>(attention_)
      .OwnColumns(pass, input, rotation, round.selection, only_reads);
}

}  // namespace tandem
