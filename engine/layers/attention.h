#pragma once

#include <optional>
#include <string>

#include "engine/layers/linear.h"
#include "engine/layers/model_source.h"
#include "engine/layers/rms_norm.h"

namespace tandem {

struct AttentionConfig {
  int hidden = 0;
  AttentionShape shape;  // Of the whole layer, before it is split over ranks.
  bool qkv_bias = false;
  bool output_bias = false;
  std::optional<float> head_norm_epsilon;  // If set, queries and keys are normalised by head.
  float head_norm_offset = 0;              // Added to those norms' weights.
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

 private:
  HeadNorms head_norms() const {
    return {query_norm_.weight.values, key_norm_.weight.values, key_norm_.epsilon};
  }

  AttentionShape shape_;  // This rank's part.
  int page_part_ = 0;
  Linear qkv_;
  Linear context_kv_;  // A copy of the end of qkv_: every row of a sequence needs just that.
  std::optional<Linear> gate_;
  OutputLinear output_;
  RmsNorm query_norm_;
  RmsNorm key_norm_;
};

}  // namespace tandem
