// The DeepSeek V4 form: blocks like the trunk's, whose context lies in rings beside the trunk's.

#include <algorithm>
#include <utility>

#include "engine/draft/dspark/backbone.h"
#include "engine/layers/rotation_table.h"
#include "engine/models/deepseek_v4_config.h"

namespace tandem {
namespace {

constexpr int kMaxBlocks = 64;

std::string BlockName(int index) { return absl::StrCat("mtp.", index); }

// num_nextn_predict_layers says 1 whatever there is, but compress_ratios goes on for the blocks.
int CountBlocks(const ModelSource& source, int trunk_layers) {
  int blocks = static_cast<int>(source.config.Ints("compress_ratios").size()) - trunk_layers;
  blocks = std::clamp(blocks, 1, kMaxBlocks);
  while (blocks < kMaxBlocks && !source.loader.Has(BlockName(blocks - 1) + ".markov_head") &&
         source.loader.Has(BlockName(blocks))) {
    ++blocks;
  }
  return blocks;
}

class HyperBackbone : public Backbone {
 public:
  HyperBackbone(const DeepseekV4Config& trunk, int block_size) : config_(trunk.layers[0]) {
    config_.attention.compression = Compression::kNone;
    config_.attention.ratio = 0;
    config_.attention.block = block_size;
    config_.experts.hashed_tokens = 0;
  }

  absl::Status Load(const ModelSource& from, int blocks, const Rotary& rotary) {
    HyperLayout layout(from.backend, from.layout);
    const HyperSource source = {from.loader, from.ranks, layout, /*module_names=*/false};
    for (int index = 0; index < blocks; ++index) {
      ASSIGN_OR_RETURN(HyperBlock block, HyperBlock::Load(source, BlockName(index), config_));
      blocks_.push_back(std::move(block));
    }
    ASSIGN_OR_RETURN(exit_, HyperConnection::Load(from.loader, BlockName(blocks - 1) + ".hc_head_",
                                                  config_.mixing, config_.attention.hidden,
                                                  HyperConnection::Role::kExit));
    ASSIGN_OR_RETURN(rotation_, RotationTable::Load(from.loader, rotary));
    return absl::OkStatus();
  }

  void StoreContext(Tensor context, Pass pass) const override {
    const Tensor rotation = rotation_.At(pass);
    for (const HyperBlock& block : blocks_) block.attention().StoreContext(context, rotation, pass);
  }

  void Replay(const Pass& pass) const override {
    for (const HyperBlock& block : blocks_) block.Replay(pass);
  }

  absl::Status Run(Tensor x, Pass pass, const DraftCapture& capture) const override {
    const Tensor streams = pass.Take(width());
    FillStreams(pass.backend, x, streams);
    const Rotations rotations = {.forward = rotation_.At(pass),
                                 .backward = rotation_.Inverse(pass)};
    for (const HyperBlock& block : blocks_) {
      RETURN_IF_ERROR(block.Forward(streams, rotations, pass));
      capture("block_outs", streams);
    }
    pass.backend.CopyColumns(exit_.Collapse(pass, streams).x, 0, x, 0, x.columns);
    return absl::OkStatus();
  }

 private:
  int width() const { return config_.mixing.streams * config_.attention.hidden; }

  HyperBlockConfig config_;
  RotationTable rotation_;
  std::vector<HyperBlock> blocks_;
  HyperConnection exit_;
};

}  // namespace

absl::StatusOr<DsparkForm> LoadHyperForm(const ModelSource& source, int block_size) {
  ASSIGN_OR_RETURN(const DeepseekV4Config trunk, DeepseekV4Config::Read(source.config));
  const int blocks = CountBlocks(source, trunk.layers.size());
  auto backbone = std::make_unique<HyperBackbone>(trunk, block_size);
  RETURN_IF_ERROR(backbone->Load(source, blocks, trunk.window_rotary));
  return DsparkForm{.backbone = std::move(backbone),
                    .norm_epsilon = trunk.layers[0].mixing.norm_epsilon,
                    .projection = "mtp.0.main_proj",
                    .context_norm = "mtp.0.main_norm",
                    .heads = BlockName(blocks - 1) + "."};
}

}  // namespace tandem
