// Llama, Mistral, Qwen2, Qwen3 and Qwen3-MoE.

#include <algorithm>
#include <array>
#include <utility>

#include "absl/status/status_macros.h"
#include "engine/layers/vocabulary.h"
#include "engine/models/architecture.h"
#include "engine/models/dense_layer.h"

namespace tandem {
namespace {

class DenseModel : public Model {
 public:
  explicit DenseModel(Rotary rotary) : rotary_(std::move(rotary)) {}

  absl::Status Load(const DenseConfig& config, WeightLoader& loader, const Backend& backend,
                    const Communicator& ranks) {
    const int hidden = config.attention.hidden;
    sizes_ = {.vocab_size = config.vocab_size,
              .context_length = rotary_.context_length(),
              .layers = static_cast<int>(config.windows.size()),
              .width = hidden};
    ASSIGN_OR_RETURN(vocabulary_,
                     Vocabulary::Load(loader, ranks, "model.embed_tokens", "lm_head",
                                      config.tied_embeddings, config.vocab_size, hidden));
    int widest = vocabulary_.scratch_columns();
    for (int index = 0; index < sizes_.layers; ++index) {
      ASSIGN_OR_RETURN(DenseLayer layer,
                       DenseLayer::Load(config, absl::StrCat("model.layers.", index), index,
                                        sizes_.page_bytes, loader, ranks));
      sizes_.page_bytes += backend.KvBytesPerPage(layer.attention.shape());
      widest = std::max(widest, layer.scratch_columns());
      layers_.push_back(std::move(layer));
    }
    ASSIGN_OR_RETURN(norm_, RmsNorm::Load(loader, "model.norm", hidden, config.norm_epsilon));
    // The residual, two norms' outputs, the rotation, and the larger half of a layer.
    sizes_.scratch_columns = 3 * hidden + config.attention.shape.head_dim + widest;
    return absl::OkStatus();
  }

  const ModelSizes& sizes() const override { return sizes_; }
  const Vocabulary& vocabulary() const override { return vocabulary_; }

  absl::Status Forward(Pass pass, std::span<const int> logit_rows, Tensor logits) const override {
    const Tensor rotation = rotary_(pass);
    const Tensor residual = pass.Take(sizes_.width);
    RETURN_IF_ERROR(vocabulary_.Embed(pass, residual));
    for (int index = 0; index < sizes_.layers; ++index) {
      RETURN_IF_ERROR(layers_[index].Forward(residual, rotation, pass));
      pass.tap(index, residual);
    }
    return vocabulary_.Logits(pass, residual, logit_rows, norm_, logits);
  }

 private:
  ModelSizes sizes_;
  Rotary rotary_;
  Vocabulary vocabulary_;
  std::vector<DenseLayer> layers_;
  RmsNorm norm_;
};

template <DenseFamily kFamily>
absl::StatusOr<std::unique_ptr<Model>> LoadDense(const ModelSource& source) {
  RETURN_IF_ERROR(CheckIsCausal(source.config));
  ASSIGN_OR_RETURN(const DenseConfig config, DenseConfig::Read(source.config, kFamily));
  auto model = std::make_unique<DenseModel>(config.rotary);
  RETURN_IF_ERROR(model->Load(config, source.loader, source.backend, source.ranks));
  return model;
}

constexpr std::array kDenseArchitectures = {
    Architecture{"LlamaForCausalLM", "llama", LoadDense<DenseFamily::kLlama>},
    Architecture{"MistralForCausalLM", "mistral", LoadDense<DenseFamily::kMistral>},
    Architecture{"Qwen2ForCausalLM", "qwen2", LoadDense<DenseFamily::kQwen2>},
    Architecture{"Qwen3ForCausalLM", "qwen3", LoadDense<DenseFamily::kQwen3>},
    Architecture{"Qwen3MoeForCausalLM", "qwen3_moe", LoadDense<DenseFamily::kQwen3Moe>},
};

}  // namespace

std::span<const Architecture> DenseArchitectures() { return kDenseArchitectures; }

}  // namespace tandem
