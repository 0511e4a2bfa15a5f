// DeepSeek V4: docs/deepseek-v4.md has its equations.

#include <array>
#include <map>
#include <set>
#include <utility>

#include "absl/status/status_macros.h"
#include "engine/layers/rotation_table.h"
#include "engine/layers/vocabulary.h"
#include "engine/models/architecture.h"
#include "engine/models/deepseek_v4_config.h"

namespace tandem {
namespace {

class DeepseekV4Model : public Model {
 public:
  explicit DeepseekV4Model(DeepseekV4Config config)
      : config_(std::move(config)), hidden_(config_.layers[0].attention.hidden) {}

  absl::Status Load(const ModelSource& from) {
    WeightLoader& loader = from.loader;
    const std::string root = loader.Has("layers") || !loader.Has("model") ? "" : "model.";
    const bool module_names =
        !loader.Has(root + "layers.0.attn") && loader.Has(root + "layers.0.self_attn");
    HyperLayout layout(from.backend, from.layout);
    const HyperSource source = {loader, from.ranks, layout, module_names};
    for (const HyperBlockConfig& layer : config_.layers) {
      from.Enter(blocks_.size());
      ASSIGN_OR_RETURN(
          HyperBlock block,
          HyperBlock::Load(source, absl::StrCat(root, "layers.", blocks_.size()), layer));
      blocks_.push_back(std::move(block));
      ratios_.insert(layer.attention.ratio);
    }
    RETURN_IF_ERROR(LoadEnds(from, root));
    ASSIGN_OR_RETURN(window_rotation_, RotationTable::Load(loader, config_.window_rotary));
    ASSIGN_OR_RETURN(compressed_rotation_, RotationTable::Load(loader, config_.compressed_rotary));
    shape_ = {.vocab_size = config_.vocab_size,
              .context_length = config_.context_length,
              .layers = static_cast<int>(blocks_.size()),
              .width = config_.layers[0].mixing.streams * hidden_};
    return absl::OkStatus();
  }

  const ModelShape& shape() const override { return shape_; }
  const Vocabulary& vocabulary() const override { return vocabulary_; }

  absl::Status Forward(Pass pass, std::span<const int> logit_rows, Tensor logits) const override {
    const Tensor streams = pass.Take(shape_.width);
    RETURN_IF_ERROR(pass.stage.is_first() ? Embed(pass, streams) : pass.handoff->Take(streams));
    std::map<int, Rotations> rotations;
    for (const int ratio : ratios_) rotations[ratio] = Rotate(pass, ratio);
    for (int index = pass.stage.first_layer; index < pass.stage.End(shape_.layers); ++index) {
      const int ratio = config_.layers[index].attention.ratio;
      RETURN_IF_ERROR(blocks_[index].Forward(streams, rotations[ratio], pass));
      pass.ShowOutput(index, streams);
    }
    if (!pass.stage.is_last()) pass.handoff->Give(streams);
    if (!pass.stage.is_last() || logit_rows.empty()) return absl::OkStatus();
    const Tensor x = exit_.Collapse(pass, streams).x;
    return vocabulary_.Logits(pass, x, logit_rows, norm_, logits);
  }

  void Replay(const Pass& pass) const override {
    for (int index = pass.stage.first_layer; index < pass.stage.End(shape_.layers); ++index) {
      blocks_[index].Replay(pass);
    }
  }

 private:
  // save_pretrained gives these tensors their modules' names even beside released ones.
  absl::Status LoadEnds(const ModelSource& source, const std::string& root) {
    WeightLoader& loader = source.loader;
    const StreamMixing& mixing = config_.layers[0].mixing;
    const std::string embedding = loader.Spelling({root + "embed", root + "embed_tokens"});
    const std::string head = loader.Spelling({"head", "lm_head"});
    const bool released_exit = loader.Has(root + "hc_head_fn") || !loader.Has(root + "hc_head");
    ASSIGN_OR_RETURN(vocabulary_, Vocabulary::Load(source, embedding, head, config_.tied_embeddings,
                                                   config_.vocab_size, hidden_));
    ASSIGN_OR_RETURN(
        exit_, HyperConnection::Load(loader, root + (released_exit ? "hc_head_" : "hc_head.hc_"),
                                     mixing, hidden_, HyperConnection::Role::kExit));
    ASSIGN_OR_RETURN(norm_, RmsNorm::Load(loader, root + "norm", hidden_, mixing.norm_epsilon));
    return absl::OkStatus();
  }

  absl::Status Embed(Pass pass, Tensor streams) const {
    const Tensor x = pass.Take(hidden_);
    RETURN_IF_ERROR(vocabulary_.Embed(pass, x));
    FillStreams(pass.backend, x, streams);
    return absl::OkStatus();
  }

  Rotations Rotate(Pass& pass, int ratio) const {
    const RotationTable& table = ratio == 0 ? window_rotation_ : compressed_rotation_;
    return {.forward = table.At(pass),
            .backward = table.Inverse(pass),
            .entry = ratio == 0 ? Tensor() : table.At(pass, ratio - 1)};
  }

  const DeepseekV4Config config_;
  const int hidden_;
  ModelShape shape_;
  RotationTable window_rotation_;
  RotationTable compressed_rotation_;
  std::set<int> ratios_;  // Those that any layer has.
  Vocabulary vocabulary_;
  std::vector<HyperBlock> blocks_;
  HyperConnection exit_;
  RmsNorm norm_;
};

absl::StatusOr<std::unique_ptr<Model>> LoadDeepseekV4(const ModelSource& source) {
  if (source.fp8_cache) {
    return absl::UnimplementedError(
        "--kv-cache-dtype fp8 is not supported for DeepSeek V4, whose cache is compressed already");
  }
  ASSIGN_OR_RETURN(DeepseekV4Config config, DeepseekV4Config::Read(source.config));
  auto model = std::make_unique<DeepseekV4Model>(std::move(config));
  RETURN_IF_ERROR(model->Load(source));
  return model;
}

constexpr std::array kHyperArchitectures = {
    Architecture{"DeepseekV4ForCausalLM", "deepseek_v4", LoadDeepseekV4},
};

}  // namespace

std::span<const Architecture> HyperArchitectures() { return kHyperArchitectures; }

}  // namespace tandem
