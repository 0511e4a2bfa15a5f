#include "engine/layers/layer_inputs.h"

#include <cmath>
#include <numbers>

#include "absl/status/status_macros.h"
#include "kernels/ops/heads.h"

namespace tandem {

absl::StatusOr<LayerInputs> LayerInputs::Load(const ModelSource& source, const std::string& prefix,
                                              const LayerInputsConfig& config) {
  WeightLoader& loader = source.loader;
  const int columns = config.layers * config.width;
  LayerInputs inputs;
  inputs.layers_ = config.layers;
  ASSIGN_OR_RETURN(inputs.table_,
                   Vocabulary::LoadTable(loader, source.ranks, prefix + "embed_tokens_per_layer",
                                         config.vocab_size, columns));
  inputs.table_.ScaleEmbeddings(std::sqrt(static_cast<float>(config.width)));
  const Part rows = {prefix + "per_layer_model_projection", source.ranks.Cover(columns)};
  ASSIGN_OR_RETURN(inputs.projection_, Linear::Load(loader, {rows}, config.hidden, /*bias=*/false,
                                                    {.adaptable = true}));
  ASSIGN_OR_RETURN(inputs.norm_, RmsNorm::Load(loader, prefix + "per_layer_projection_norm",
                                               config.width, config.norm_epsilon));
  return inputs;
}

absl::StatusOr<Tensor> LayerInputs::operator()(Pass& pass, Tensor embedded) const {
  const Tensor inputs = pass.Take(table_.hidden());
  RETURN_IF_ERROR(table_.Embed(pass, inputs));

  Pass projecting = pass;
  const Tensor own_columns = projection_(projecting, embedded);
  ASSIGN_OR_RETURN(const Tensor projected, projecting.Join(own_columns, inputs.columns));
  pass.backend.Rescale(projected, 1 / std::sqrt(static_cast<float>(embedded.columns)), /*bound=*/0);
  const Heads by_layer = Heads::Of(projected, layers_);
  pass.backend.heads().Normalize(by_layer, norm_.weight.values, /*bias=*/{}, norm_.epsilon,
                                 by_layer);
  pass.backend.Add(projected, inputs);
  pass.backend.Rescale(inputs, 1 / std::numbers::sqrt2_v<float>, /*bound=*/0);
  return inputs;
}

}  // namespace tandem
