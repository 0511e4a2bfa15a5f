// DeepSeek V4: docs/deepseek-v4.md has its equations.

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <utility>

#include "absl/status/status_macros.h"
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
    StateLayout layout(from.backend);
    const HyperSource source = {loader, from.ranks, layout, module_names};
    for (const HyperBlockConfig& layer : config_.layers) {
      ASSIGN_OR_RETURN(
          HyperBlock block,
          HyperBlock::Load(source, absl::StrCat(root, "layers.", blocks_.size()), layer));
      blocks_.push_back(std::move(block));
      ratios_.insert(layer.attention.ratio);
    }
    RETURN_IF_ERROR(LoadEnds(source, root));
    sizes_ = {.vocab_size = config_.vocab_size,
              .context_length = config_.context_length,
              .layers = static_cast<int>(blocks_.size()),
              .width = config_.layers[0].mixing.streams * hidden_,
              .page_bytes = layout.page_bytes(),
              .block_tokens = layout.block_tokens(),
              .slot_bytes = layout.slot_bytes(),
              .record_columns = layout.record_columns()};
    sizes_.scratch_columns = ScratchColumns();
    return absl::OkStatus();
  }

  const ModelSizes& sizes() const override { return sizes_; }
  const Vocabulary& vocabulary() const override { return vocabulary_; }

  absl::Status Forward(Pass pass, std::span<const int> logit_rows, Tensor logits) const override {
    const Tensor streams = pass.Take(sizes_.width);
    RETURN_IF_ERROR(Embed(pass, streams));
    std::map<int, Rotations> rotations;
    for (const int ratio : ratios_) rotations[ratio] = Rotate(pass, ratio);
    for (int index = 0; index < sizes_.layers; ++index) {
      const int ratio = config_.layers[index].attention.ratio;
      RETURN_IF_ERROR(blocks_[index].Forward(streams, rotations[ratio], pass));
      pass.tap(index, streams);
    }
    if (logit_rows.empty()) return absl::OkStatus();
    const Tensor x = exit_.Collapse(pass, streams).x;
    return vocabulary_.Logits(pass, x, logit_rows, norm_, logits);
  }

  void Replay(Pass pass) const override {
    for (const HyperBlock& block : blocks_) block.Replay(pass);
  }

 private:
  // save_pretrained gives these tensors their modules' names even beside released ones.
  absl::Status LoadEnds(const HyperSource& source, const std::string& root) {
    WeightLoader& loader = source.loader;
    const StreamMixing& mixing = config_.layers[0].mixing;
    const std::string embedding = loader.Spelling({root + "embed", root + "embed_tokens"});
    const std::string head = loader.Spelling({"head", "lm_head"});
    const bool released_exit = loader.Has(root + "hc_head_fn") || !loader.Has(root + "hc_head");
    ASSIGN_OR_RETURN(vocabulary_,
                     Vocabulary::Load(loader, source.ranks, embedding, head,
                                      config_.tied_embeddings, config_.vocab_size, hidden_));
    ASSIGN_OR_RETURN(
        exit_, HyperConnection::Load(loader, root + (released_exit ? "hc_head_" : "hc_head.hc_"),
                                     mixing, hidden_, HyperConnection::Role::kExit));
    ASSIGN_OR_RETURN(norm_, RmsNorm::Load(loader, root + "norm", hidden_, mixing.norm_epsilon));
    return absl::OkStatus();
  }

  // The streams, the rotations, and the most that a block or an end takes.
  int ScratchColumns() const {
    int most = exit_.scratch_columns() + vocabulary_.scratch_columns();
    for (const HyperBlock& block : blocks_) most = std::max(most, block.scratch_columns());
    return sizes_.width + 3 * static_cast<int>(ratios_.size()) * config_.window_rotary.columns() +
           most;
  }

  absl::Status Embed(Pass pass, Tensor streams) const {
    const Tensor x = pass.Take(hidden_);
    RETURN_IF_ERROR(vocabulary_.Embed(pass, x));
    FillStreams(pass.backend, x, streams);
    return absl::OkStatus();
  }

  Rotations Rotate(Pass& pass, int ratio) const {
    const Rotary& rotary = ratio == 0 ? config_.window_rotary : config_.compressed_rotary;
    return {.forward = rotary(pass),
            .backward = rotary.Inverse()(pass),
            .entry = ratio == 0 ? Tensor() : rotary(pass, ratio - 1)};
  }

  const DeepseekV4Config config_;
  const int hidden_;
  ModelSizes sizes_;
  std::set<int> ratios_;  // Those that any layer has.
  Vocabulary vocabulary_;
  std::vector<HyperBlock> blocks_;
  HyperConnection exit_;
  RmsNorm norm_;
};

absl::StatusOr<std::unique_ptr<Model>> LoadDeepseekV4(const ModelSource& source) {
  return LoadStack<DeepseekV4Model>(DeepseekV4Config::Read(source.config), source);
}

constexpr std::array kHyperArchitectures = {
    Architecture{"DeepseekV4ForCausalLM", "deepseek_v4", LoadDeepseekV4},
};

}  // namespace

std::span<const Architecture> HyperArchitectures() { return kHyperArchitectures; }

}  // namespace tandem
