#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "engine/layers/depth_mix.h"
#include "engine/layers/rotation_table.h"
#include "engine/models/decoder_spec.h"

namespace tandem {

// How a sublayer, or the head, reads the residual.
struct ResidualReader {
  // `mix` and `norm` are the names of modules.
  static absl::StatusOr<ResidualReader> Load(WeightLoader& loader, const DecoderSpec& spec,
                                             const std::string& mix, const std::string& norm);

  // What the norm takes.
  Tensor Mixed(Pass& pass, const Depths& depths) const {
    return mix ? (*mix)(pass, depths) : depths.sum();
  }
  void Read(Pass pass, const Depths& depths, Tensor out) const;
  // Adds the last sublayer's `update` to the residual first, in the same operation if it can.
  void AddAndRead(const Pass& pass, Tensor update, const Depths& depths, Tensor out) const;

  std::optional<DepthMix> mix;  // Only with attention residuals.
  RmsNorm norm;
};

// The layers of a DecoderSpec, without the embedding before them and the head after them.
class DecoderLayers {
 public:
  static absl::StatusOr<DecoderLayers> Load(const ModelSource& source, const DecoderSpec& spec);

  // Takes the residual through the layers of the pass's stage, and shows each one's output to the
  // pass's tap. Only the first stage is given a residual: the others get theirs handed on. If
  // `wanted` is set, the stage's last layer may leave the output of all other rows unfinished.
  absl::Status Forward(Depths& depths, Pass pass, std::optional<Slice> wanted = {}) const;
  // As Model::Replay.
  void Replay(const Pass& pass) const;
  // For a drafter, whose layers are all of the plain Attention: Attention::StoreContext in each.
  void StoreContext(Tensor context, Pass pass) const;

 private:
  struct Layer {
    bool starts_block = false;
    bool needs_selection = false;  // It, or a later layer, uses one that an earlier layer made.
    ResidualReader attention_input;
    std::variant<Attention, LatentAttention, DeltaAttention> attention;
    ResidualReader mlp_input;
    std::variant<GatedMlp, Experts> mlp;
  };

  // What a pass makes once for the attention of all layers.
  struct Positions {
    Tensor rotation;
    Selection selection;
  };

  static absl::StatusOr<Layer> LoadLayer(const ModelSource& source, const DecoderSpec& spec,
                                         int index);
  // What crosses from one pipeline stage to the next, which starts at `layer`.
  std::vector<Tensor> Carried(int layer, const Depths& depths, Tensor selection) const;
  // These give the sublayer's whole result, joined from the ranks.
  static absl::StatusOr<Tensor> Attend(const Layer& layer, Pass& pass, Tensor x,
                                       const Positions& positions);
  static absl::StatusOr<Tensor> FeedForward(const Layer& layer, Pass& pass, Tensor x);
  // Adds FeedForward to `sum`, for the `wanted` rows at least.
  static absl::Status AddLastMlp(const Layer& layer, Pass pass, Tensor x, Tensor sum, Slice wanted);

  int selected_ = 0;
  std::optional<RotationTable> rotation_;
  std::vector<Layer> layers_;
};

}  // namespace tandem
