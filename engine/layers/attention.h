#pragma once

#include <optional>
#include <string>

#include "engine/layers/linear.h"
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
};

// Grouped-query attention with rotary positions, over a paged cache.
class Attention {
 public:
  // The layer keeps its keys and values `page_offset` bytes into each page.
  static absl::StatusOr<Attention> Load(WeightLoader& loader, const Communicator& ranks,
                                        const std::string& name, const AttentionConfig& config,
                                        size_t page_offset);

  // This rank's part.
  const AttentionShape& shape() const { return shape_; }
  int scratch_columns() const {
    return qkv_.outputs() + (gate_ ? 2 : 1) * shape_.heads * shape_.head_dim + output_.outputs();
  }

  absl::Status AddTo(Tensor residual, Tensor x, Tensor rotation, Pass pass) const;
  // For a layer that sees ahead: writes the keys and values of `x` to the cache, and nothing else.
  void StoreContext(Tensor x, Tensor rotation, Pass pass) const;

 private:
  void Store(const AttentionShape& shape, Tensor qkv, Tensor rotation, const Pass& pass) const;
  KvView Cache(const Pass& pass) const {
    return {pass.cache.data + page_offset_, pass.cache.page_stride};
  }

  AttentionShape shape_;
  size_t page_offset_ = 0;
  Linear qkv_;
  Linear context_kv_;  // A copy of the end of qkv_: every row of a sequence needs just that.
  std::optional<Linear> gate_;
  Linear output_;
  RmsNorm query_norm_;
  RmsNorm key_norm_;
};

}  // namespace tandem
