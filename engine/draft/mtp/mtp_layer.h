#pragma once

#include <variant>

#include "engine/draft/mtp/mtp_spec.h"
#include "engine/layers/rotation_table.h"

namespace tandem {

// The decoder layer of an MTP module. It is a single layer, so its keys and values follow from its
// input alone, and only the rows that draft need the rest of it. No row sees position 0.
class MtpLayer {
 public:
  // What a round keeps from step to step.
  struct Round {
    int step = 0;
    Selection selection;
  };

  static absl::StatusOr<MtpLayer> Load(const ModelSource& source, const DecoderSpec& model,
                                       const MtpSpec& mtp);

  // Caches the keys and values of the rows of `x`.
  void StoreContext(Tensor x, Pass pass) const;

  // Takes its memory from the pass's scratch.
  Round StartRound(Pass& pass) const;
  // How far past the anchor's position a step's rows lie in the cache. With a shared selection they
  // stay at the anchor, since they see what it sees and store nothing.
  int CachePlace(int step) const { return shares_selection_ ? 0 : step; }
  // Adds the layer's attention and MLP to `x`.
  absl::Status Run(Tensor x, const Round& round, Pass pass) const;

 private:
  absl::StatusOr<Tensor> Attend(Pass& pass, Tensor input, const Round& round) const;

  int selected_ = 0;
  bool shares_selection_ = false;
  RotationTable rotation_;
  RmsNorm attention_norm_;
  std::variant<Attention, LatentAttention> attention_;
  RmsNorm mlp_norm_;
  std::variant<GatedMlp, Experts> mlp_;
};

}  // namespace tandem
