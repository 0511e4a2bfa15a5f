// The text models of Gemma 3 and Gemma 4.

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "engine/layers/rotation_table.h"
#include "engine/models/architecture.h"
#include "engine/models/gemma_config.h"

namespace tandem {
namespace {

class Gemma : public Model {
 public:
  absl::Status Load(const ModelSource& source, const GemmaConfig& config) {
    WeightLoader& loader = source.loader;
    const std::string& prefix = config.names.prefix;
    shape_ = {.vocab_size = config.vocab_size,
              .context_length = config.full_rotary.context_length(),
              .layers = static_cast<int>(config.layers.size()),
              .width = config.hidden};
    ASSIGN_OR_RETURN(vocabulary_,
                     Vocabulary::Load(source, prefix + "embed_tokens", config.names.head,
                                      config.tied_embeddings, config.vocab_size, config.hidden));
    vocabulary_.ScaleEmbeddings(std::sqrt(static_cast<float>(config.hidden)));
    vocabulary_.BoundLogits(config.logit_bound);
    if (config.layer_inputs) {
      source.Enter(0);
      input_width_ = config.layer_inputs->width;
      ASSIGN_OR_RETURN(layer_inputs_, LayerInputs::Load(source, prefix, *config.layer_inputs));
    }
    ASSIGN_OR_RETURN(sliding_rotation_, RotationTable::Load(loader, config.sliding_rotary));
    ASSIGN_OR_RETURN(full_rotation_, RotationTable::Load(loader, config.full_rotary));
    RETURN_IF_ERROR(LoadLayers(source, config));
    source.Enter(ModelSource::kHead);
    const GemmaLayerConfig& last = config.layers.back();
    ASSIGN_OR_RETURN(norm_, RmsNorm::Load(loader, prefix + "norm", config.hidden, last.norm_epsilon,
                                          last.norm_offset));
    return absl::OkStatus();
  }

  const ModelShape& shape() const override { return shape_; }
  const Vocabulary& vocabulary() const override { return vocabulary_; }
  int last_cut() const override { return last_cut_; }

  absl::Status Forward(Pass pass, std::span<const int> logit_rows, Tensor logits) const override {
    const Tensor residual = pass.Take(shape_.width);
    ASSIGN_OR_RETURN(const Tensor all_inputs, Begin(pass, residual));
    const Tensor own_input = layer_inputs_ ? pass.Take(input_width_) : Tensor();
    const Tensor sliding_rotation = sliding_rotation_.At(pass);
    const Tensor full_rotation = full_rotation_.At(pass);
    for (int index = pass.stage.first_layer; index < pass.stage.End(shape_.layers); ++index) {
      if (const int width = own_input.columns; width > 0) {
        pass.backend.CopyColumns(all_inputs, index * width, own_input, 0, width);
      }
      const Tensor rotation = slides_[index] ? sliding_rotation : full_rotation;
      RETURN_IF_ERROR(layers_[index].Forward(pass, residual, rotation, own_input));
      pass.ShowOutput(index, residual);
    }
    if (pass.stage.is_last()) return vocabulary_.Logits(pass, residual, logit_rows, norm_, logits);
    pass.handoff->Give(residual);
    if (layer_inputs_) pass.handoff->Give(all_inputs);
    return absl::OkStatus();
  }

  void Replay(const Pass& /*pass*/) const override {}

 private:
  // Fills in the residual, and returns the inputs of all layers if they have any.
  absl::StatusOr<Tensor> Begin(Pass& pass, Tensor residual) const {
    const bool embeds = pass.stage.is_first();
    RETURN_IF_ERROR(embeds ? vocabulary_.Embed(pass, residual) : pass.handoff->Take(residual));
    if (!layer_inputs_) return Tensor();
    if (embeds) return (*layer_inputs_)(pass, residual);
    const Tensor all_inputs = pass.Take(shape_.layers * input_width_);
    RETURN_IF_ERROR(pass.handoff->Take(all_inputs));
    return all_inputs;
  }

  absl::Status LoadLayers(const ModelSource& source, const GemmaConfig& config) {
    // The last layer of each type that has keys of its own.
    int sliding_owner = 0;
    int full_owner = 0;
    last_cut_ = shape_.layers - 1;
    for (int index = 0; index < shape_.layers; ++index) {
      GemmaLayerConfig layer = config.layers[index];
      slides_.push_back(layer.attention.shape.window > 0);
      int& owner = slides_.back() ? sliding_owner : full_owner;
      if (index < config.first_sharing_layer) {
        owner = index;
      } else {
        layer.attention.shared_page_part = layers_[owner].page_part();
        last_cut_ = std::min(last_cut_, owner);  // Pages are read where they lie.
      }
      source.Enter(index);
      const std::string name = absl::StrCat(config.names.prefix, "layers.", index);
      ASSIGN_OR_RETURN(layers_.emplace_back(), GemmaLayer::Load(source, name, layer));
    }
    return absl::OkStatus();
  }

  ModelShape shape_;
  Vocabulary vocabulary_;
  std::optional<LayerInputs> layer_inputs_;
  int input_width_ = 0;
  int last_cut_ = 0;
  RotationTable sliding_rotation_;
  RotationTable full_rotation_;
  std::vector<GemmaLayer> layers_;
  std::vector<bool> slides_;
  RmsNorm norm_;
};

absl::StatusOr<std::unique_ptr<Model>> LoadGemma(const ModelSource& source,
                                                 const GemmaConfig& config) {
  RETURN_IF_ERROR(source.config.status());
  auto model = std::make_unique<Gemma>();
  RETURN_IF_ERROR(model->Load(source, config));
  return model;
}

absl::StatusOr<std::unique_ptr<Model>> LoadGemma3(const ModelSource& source) {
  return LoadGemma(source, GemmaConfig::ReadGemma3(source));
}

absl::StatusOr<std::unique_ptr<Model>> LoadGemma4(const ModelSource& source) {
  return LoadGemma(source, GemmaConfig::ReadGemma4(source));
}

constexpr std::array kGemmaArchitectures = {
    Architecture{"Gemma3ForCausalLM", "gemma3_text", LoadGemma3},
    Architecture{"Gemma3ForConditionalGeneration", "gemma3", LoadGemma3},
    Architecture{"Gemma4ForCausalLM", "gemma4_text", LoadGemma4},
    Architecture{"Gemma4ForConditionalGeneration", "gemma4", LoadGemma4},
    Architecture{"Gemma4UnifiedForCausalLM", "gemma4_unified_text", LoadGemma4},
    Architecture{"Gemma4UnifiedForConditionalGeneration", "gemma4_unified", LoadGemma4},
};

}  // namespace

std::span<const Architecture> GemmaArchitectures() { return kGemmaArchitectures; }

}  // namespace tandem
