#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/layers/linear.h"
#include "engine/layers/model_source.h"
#include "engine/layers/rms_norm.h"
#include "kernels/ops/delta_attention.h"

namespace tandem {

// They differ in their tensors, and in the function of the output gate.
enum class DeltaFamily { kKimi, kQwen };

struct DeltaAttentionConfig {
  DeltaFamily family = DeltaFamily::kKimi;
  int hidden = 0;
  DeltaShape shape;  // Of the whole layer, before it is split over ranks.
  float norm_epsilon = 0;
  float lower_bound = 0;             // Of the decay's logarithm: negative, or 0 for none.
  bool full_rank_gate = false;       // Kimi's gate is g_proj, not g_b_proj after g_a_proj.
  bool grouped_projections = false;  // Qwen's are in_proj_qkvz and in_proj_ba, as in Qwen3-Next.
};

// Kimi's delta attention and Qwen's Gated DeltaNet; DeltaArgs has the equations. Each rank holds a
// share of the heads, and of their state.
class DeltaAttention {
 public:
  static absl::StatusOr<DeltaAttention> Load(const ModelSource& source, const std::string& name,
                                             const DeltaAttentionConfig& config);

  // This rank's columns of the result, [rows, its Cover of hidden].
  absl::StatusOr<Tensor> OwnColumns(Pass& pass, Tensor x) const;
  void Replay(Pass pass) const;

 private:
  // What the state depends on, and so what is recorded of a held row.
  struct Inputs {
    Tensor qkv;
    Tensor strength;
    Tensor decay;  // Before decay_up_.
  };

  absl::Status LoadKimi(WeightLoader& loader, const std::string& name);
  absl::Status LoadQwen(WeightLoader& loader, const std::string& name);
  absl::Status LoadQwenProjections(WeightLoader& loader, const std::string& name);
  absl::Status LoadGroupedProjections(WeightLoader& loader, const std::string& name);
  absl::Status LoadQwenParts(WeightLoader& loader, const std::vector<Part>& qkv,
                             const std::vector<Part>& strength, const std::vector<Part>& decay,
                             const std::vector<Part>& gate);
  // This rank's channels, if queries, keys and values are stacked in one tensor, or else in three.
  std::vector<Part> Channels(const std::string& stacked) const;
  std::vector<Part> Channels(const std::string& name, const std::string& suffix) const;
  absl::Status LoadConvolution(WeightLoader& loader, const std::vector<Part>& parts);
  absl::Status LoadDecay(WeightLoader& loader, const std::string& name);

  void Attend(Pass pass, const Inputs& inputs, Tensor gate, Tensor out) const;

  DeltaAttentionConfig config_;
  size_t slot_offset_ = 0;  // Where its state starts in each slot.
  int record_column_ = 0;   // Where its Inputs start in each record.
  Slice key_heads_;
  Slice value_heads_;
  DeltaShape shape_;  // This rank's part.
  Linear qkv_;
  Linear strength_;
  Linear decay_;
  std::optional<Linear> decay_up_;  // The second factor, if there are two.
  Linear gate_;
  std::optional<Linear> gate_up_;  // Likewise.
  Vector convolution_;             // [taps * channels]
  Vector decay_bias_;
  Vector decay_rate_;
  RmsNorm norm_;
  OutputLinear output_;
};

}  // namespace tandem
