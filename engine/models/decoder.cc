#include "engine/models/decoder.h"

#include <algorithm>
#include <optional>

#include "engine/layers/vocabulary.h"
#include "engine/models/decoder_layers.h"

namespace tandem {
namespace {

// From the first to the last of `rows`, in a pass of `whole` rows.
Slice Spanning(std::span<const int> rows, int whole) {
  if (rows.empty()) return {whole, 0, 0};
  const auto [first, last] = std::ranges::minmax(rows);
  return {whole, first, last - first + 1};
}

class Decoder : public Model {
 public:
  absl::Status Load(const ModelSource& source, const DecoderSpec& spec) {
    shape_ = {.vocab_size = spec.vocab_size,
              .context_length = spec.context_length,
              .layers = static_cast<int>(spec.layers.size()),
              .width = spec.hidden};
    spec_ = spec;
    has_drafter_ = source.has_drafter;
    ASSIGN_OR_RETURN(vocabulary_,
                     Vocabulary::Load(source, spec.prefix + "embed_tokens", spec.head,
                                      spec.tied_embeddings, spec.vocab_size, spec.hidden));
    ASSIGN_OR_RETURN(layers_, DecoderLayers::Load(source, spec));
    source.Enter(ModelSource::kHead);
    ASSIGN_OR_RETURN(head_input_,
                     ResidualReader::Load(source.loader, spec, spec.prefix + "output_attn_res",
                                          spec.prefix + "norm"));
    return absl::OkStatus();
  }

  const ModelShape& shape() const override { return shape_; }
  const Vocabulary& vocabulary() const override { return vocabulary_; }
  const DecoderSpec* spec() const override { return &spec_; }

  absl::Status Forward(Pass pass, std::span<const int> logit_rows, Tensor logits) const override {
    Depths depths(pass, shape_.width, spec_.depths());
    if (pass.stage.is_first()) {
      RETURN_IF_ERROR(vocabulary_.Embed(pass, depths.sum()));
    }
    // Most of a prompt's rows have no logits, and only a drafter reads their last layer's output.
    std::optional<Slice> wanted;
    if (pass.stage.is_last() && !has_drafter_) wanted = Spanning(logit_rows, pass.scratch.rows);
    RETURN_IF_ERROR(layers_.Forward(depths, pass, wanted));
    if (!pass.stage.is_last() || logit_rows.empty()) return absl::OkStatus();
    const Tensor x = head_input_.Mixed(pass, depths);
    return vocabulary_.Logits(pass, x, logit_rows, head_input_.norm, logits);
  }

  void Replay(const Pass& pass) const override { layers_.Replay(pass); }

 private:
  ModelShape shape_;
  DecoderSpec spec_;
  bool has_drafter_ = false;
  Vocabulary vocabulary_;
  DecoderLayers layers_;
  ResidualReader head_input_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Model>> LoadDecoder(const ModelSource& source,
                                                   const DecoderSpec& spec) {
  auto model = std::make_unique<Decoder>();
  RETURN_IF_ERROR(model->Load(source, spec));
  return model;
}

}  // namespace tandem
