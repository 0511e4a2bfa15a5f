#include "engine/layers/hyper_block.h"

#include "absl/status/status_macros.h"

namespace tandem {

absl::StatusOr<HyperBlock::Site> HyperBlock::LoadSite(WeightLoader& loader,
                                                      const std::string& connection,
                                                      const std::string& norm,
                                                      const HyperBlockConfig& config) {
  const int hidden = config.attention.hidden;
  Site site;
  ASSIGN_OR_RETURN(site.connection, HyperConnection::Load(loader, connection, config.mixing, hidden,
                                                          HyperConnection::Role::kSite));
  ASSIGN_OR_RETURN(site.norm, RmsNorm::Load(loader, norm, hidden, config.mixing.norm_epsilon));
  return site;
}

absl::StatusOr<HyperBlock> HyperBlock::Load(const HyperSource& source, const std::string& name,
                                            const HyperBlockConfig& config) {
  HyperBlock block;
  ASSIGN_OR_RETURN(block.attention_site_,
                   LoadSite(source.loader, source.Name(name, ".hc_attn_", ".attn_hc."),
                            source.Name(name, ".attn_norm", ".input_layernorm"), config));
  ASSIGN_OR_RETURN(block.attention_,
                   CompressedAttention::Load(source, source.Name(name, ".attn", ".self_attn"),
                                             config.attention));
  ASSIGN_OR_RETURN(block.experts_site_,
                   LoadSite(source.loader, source.Name(name, ".hc_ffn_", ".ffn_hc."),
                            source.Name(name, ".ffn_norm", ".post_attention_layernorm"), config));
  ASSIGN_OR_RETURN(block.experts_,
                   Experts::Load(source.loader, source.ranks, source.Name(name, ".ffn", ".mlp"),
                                 config.experts));
  return block;
}

absl::Status HyperBlock::Site::Apply(Tensor streams, Pass pass, Sublayer sublayer) const {
  const auto [x, routes] = connection.Collapse(pass, streams);
  norm.Into(pass, x, x);
  ASSIGN_OR_RETURN(const Tensor own, sublayer(pass, x));
  ASSIGN_OR_RETURN(const Tensor y, pass.Join(own, x.columns));
  pass.backend.hyper().Expand(y, routes, streams);
  return absl::OkStatus();
}

absl::Status HyperBlock::Forward(Tensor streams, const Rotations& rotations,
                                 const Pass& pass) const {
  RETURN_IF_ERROR(attention_site_.Apply(streams, pass, [&](Pass& inner, Tensor x) {
    return attention_.OwnColumns(inner, x, rotations);
  }));
  return experts_site_.Apply(streams, pass,
                             [&](Pass& inner, Tensor x) { return experts_.OwnColumns(inner, x); });
}

}  // namespace tandem
