#pragma once

#include <optional>
#include <string>

#include "engine/layers/linear.h"
#include "engine/layers/model_source.h"
#include "engine/layers/projection_norms.h"
#include "engine/layers/rms_norm.h"

namespace tandem {

struct AttentionConfig {
  int hidden = 0;
  AttentionShape shape;  // Of the whole layer, before it is split over ranks.
  bool qkv_bias = false;
  bool output_bias = false;
  bool fused_qkv = false;                  // The three projections are one matrix, qkv_proj.
  bool keys_are_values = false;            // There is no v_proj, and k_proj serves for both.
  std::optional<float> head_norm_epsilon;  // If set, queries and keys are normalised by head.
  float head_norm_offset = 0;              // Added to those norms' weights.
  bool norms_span_heads = false;           // Those norms take all heads of a row together.
  bool value_norm = false;                 // Values are normalised by head too, without weights.
  float score_scale = 0;  // If not 0, it replaces 1 / sqrt(head_dim). It needs head norms.
  bool rotates = true;
  QueryGrowth query_growth;
  bool sinks = false;  // See Backend::Attend.
  // If set, the layer has only queries, and reads the keys and values of the layer whose
  // page_part() this is.
  std::optional<int> shared_page_part;
  // In q_proj each head's query is followed by a gate, whose sigmoid multiplies its output.
  bool output_gate = false;
  // For a drafter, which calls StoreContext. Its pages are kept behind any window too, so that the
  // target can still resume from every cached block.
  bool stores_context = false;
};

// Grouped-query attention with rotary positions, over a paged cache.
class Attention {
 public:
  static absl::StatusOr<Attention> Load(const ModelSource& source, const std::string& name,
                                        const AttentionConfig& config);

  // This rank's columns of the result, [rows, its Cover of hidden].
  absl::StatusOr<Tensor> OwnColumns(Pass& pass, Tensor x, Tensor rotation) const;
  // For a drafter's layer: writes the keys and values of `x` to the cache, and nothing else.
  void StoreContext(Tensor x, Tensor rotation, Pass pass) const;

  int page_part() const { return page_part_; }

 private:
  // `heads` and `kv_heads` are this rank's.
  absl::Status LoadProjections(const ModelSource& source, const std::string& name,
                               const AttentionConfig& config, Slice heads, Slice kv_heads);
  absl::Status LoadHeadNorms(WeightLoader& loader, const std::string& name,
                             const AttentionConfig& config);

  HeadNorms head_norms() const {
    return {query_norm_.weight.values, key_norm_.weight.values, query_norm_.epsilon,
            value_norm_.values, query_growth_};
  }

  AttentionShape shape_;  // This rank's part.
  int page_part_ = 0;
  bool stores_ = true;  // Whether the layer has keys and values of its own.
  bool rotates_ = true;
  QueryGrowth query_growth_;
  Linear qkv_;
  Linear context_kv_;  // A copy of the end of qkv_: every row of a sequence needs just that.
  std::optional<Linear> gate_;
  OutputLinear output_;
  RmsNorm query_norm_;
  RmsNorm key_norm_;
  Vector value_norm_;
  std::optional<ProjectionNorms> projection_norms_;
  Vector sinks_;
};

}  // namespace tandem
