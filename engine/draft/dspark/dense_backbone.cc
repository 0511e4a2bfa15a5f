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

// speculators counts a window back from the anchor, and leaves the block out of that count. Unless
// told otherwise, such a layer is causal within the block.
void AddSpeculatorsWindows(const Config& config, const Config& layers, DecoderSpec& spec) {
  const int count = spec.layers.size();
  const std::vector<bool> slides =
      layers.Has("layer_types")
          ? layers.Choices("layer_types", count, "sliding_attention", "full_attention")
          : std::vector<bool>(count, false);
  for (int index = 0; index < count; ++index) {
    AttentionShape& shape = std::get<AttentionConfig>(spec.layers[index].attention).shape;
    shape.window = slides[index] ? layers.Int("sliding_window") + 1 : 0;
    shape.block_window = slides[index];
    shape.sees_ahead = !slides[index] || config.Bool("sliding_window_non_causal", false);
  }
}

}  // namespace

absl::StatusOr<DsparkForm> LoadDenseForm(const ModelSource& source, const DsparkConfig& dspark) {
  const Config config = dspark.Layers(source.config);
  DecoderSpec spec =
      Qwen3Spec({config, source.loader, source.backend, source.ranks, source.layout});
  spec.prefix = "";
  const bool speculators = dspark.layout == DsparkLayout::kSpeculators;
  for (LayerSpec& layer : spec.layers) {
    auto& attention = std::get<AttentionConfig>(layer.attention);
    attention.stores_context = true;
    attention.shape.sees_ahead = true;
    if (attention.shape.window > 0 && !speculators) {
      config.Refuse("use_sliding_window", "in this layout a drafter must see its whole context");
    }
  }
  if (speculators) AddSpeculatorsWindows(source.config, config, spec);
  RETURN_IF_ERROR(source.config.status());
  ASSIGN_OR_RETURN(DecoderLayers layers, DecoderLayers::Load(source, spec));
  return DsparkForm{.backbone = std::make_unique<DenseBackbone>(std::move(layers)),
                    .norm_epsilon = spec.norm_epsilon,
                    .projection = "fc",
                    .context_norm = "hidden_norm",
                    .confidence_after_norm = true};
}

}  // namespace tandem
