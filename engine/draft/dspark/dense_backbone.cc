// The dense form: Qwen3 layers, whose context lies in the target's pages.

#include <utility>

#include "engine/draft/dspark/backbone.h"
#include "engine/models/decoder_layers.h"
#include "engine/models/dense_families.h"

namespace tandem {
namespace {

class DenseBackbone : public Backbone {
 public:
  explicit DenseBackbone(DecoderLayers layers) : layers_(std::move(layers)) {}

  void StoreContext(Tensor context, Pass pass) const override {
    layers_.StoreContext(context, pass);
  }

  absl::Status Run(Tensor x, Pass pass, const DraftCapture& capture) const override {
    const Pass::Tap show = [&](int /*layer*/, Tensor output) { capture("block_outs", output); };
    pass.tap = &show;
    Depths residual(x);
    return layers_.Forward(residual, pass);
  }

 private:
  const DecoderLayers layers_;
};

}  // namespace

absl::StatusOr<DsparkForm> LoadDenseForm(const ModelSource& source) {
  DecoderSpec spec = Qwen3Spec(source);
  spec.prefix = "";
  for (LayerSpec& layer : spec.layers) {
    auto& attention = std::get<AttentionConfig>(layer.attention);
    attention.stores_context = true;
    AttentionShape& shape = attention.shape;
    shape.sees_ahead = true;
    if (shape.window > 0) {
      source.config.Refuse("use_sliding_window", "a drafter must attend to its whole context");
    }
  }
  RETURN_IF_ERROR(source.config.status());
  ASSIGN_OR_RETURN(DecoderLayers layers, DecoderLayers::Load(source, spec));
  return DsparkForm{.backbone = std::make_unique<DenseBackbone>(std::move(layers)),
                    .norm_epsilon = spec.norm_epsilon,
                    .projection = "fc",
                    .context_norm = "hidden_norm",
                    .confidence_after_norm = true};
}

}  // namespace tandem
