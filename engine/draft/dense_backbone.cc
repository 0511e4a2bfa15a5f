// The dense form: Qwen3 layers, whose context lies in the target's pages.

#include <algorithm>
#include <utility>

#include "engine/draft/backbone.h"
#include "engine/models/dense_layer.h"

namespace tandem {
namespace {

class DenseBackbone : public Backbone {
 public:
  explicit DenseBackbone(DenseConfig config) : config_(std::move(config)) {
    config_.attention.shape.sees_ahead = true;
  }

  absl::Status Load(const ModelSource& source, ModelSizes& sizes) {
    for (int index = 0; index < config_.windows.size(); ++index) {
      ASSIGN_OR_RETURN(DenseLayer layer,
                       DenseLayer::Load(config_, absl::StrCat("layers.", index), index,
                                        sizes.page_bytes, source.loader, source.ranks));
      sizes.page_bytes += source.backend.KvBytesPerPage(layer.attention.shape());
      layers_.push_back(std::move(layer));
    }
    return absl::OkStatus();
  }

  int scratch_columns() const override {
    return config_.rotary.columns() + 2 * config_.attention.hidden + layers_[0].scratch_columns();
  }

  void StoreContext(Tensor context, Pass pass) const override {
    const Tensor rotation = config_.rotary(pass);
    for (const DenseLayer& layer : layers_) layer.attention.StoreContext(context, rotation, pass);
  }

  absl::Status Run(Tensor x, Pass pass, const DraftCapture& capture) const override {
    const Tensor rotation = config_.rotary(pass);
    for (const DenseLayer& layer : layers_) {
      RETURN_IF_ERROR(layer.Forward(x, rotation, pass));
      capture("block_outs", x);
    }
    return absl::OkStatus();
  }

 private:
  DenseConfig config_;
  std::vector<DenseLayer> layers_;
};

}  // namespace

absl::StatusOr<DsparkForm> LoadDenseForm(const ModelSource& source, ModelSizes& sizes) {
  ASSIGN_OR_RETURN(const DenseConfig config, DenseConfig::Read(source.config, DenseFamily::kQwen3));
  if (std::ranges::max(config.windows) > 0) {
    source.config.Refuse("use_sliding_window", "a drafter must attend to its whole context");
    return source.config.status();
  }
  auto backbone = std::make_unique<DenseBackbone>(config);
  RETURN_IF_ERROR(backbone->Load(source, sizes));
  return DsparkForm{.backbone = std::move(backbone),
                    .norm_epsilon = config.norm_epsilon,
                    .projection = "fc",
                    .context_norm = "hidden_norm",
                    .confidence_after_norm = true};
}

}  // namespace tandem
