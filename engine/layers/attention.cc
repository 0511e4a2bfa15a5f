#include "engine/layers/attention.h"

#include "absl/status/status_macros.h"

namespace tandem {

absl::StatusOr<Attention> Attention::Load(WeightLoader& loader, const Communicator& ranks,
                                          const std::string& name, const AttentionConfig& config,
                                          size_t page_offset) {
  const int dim = config.shape.head_dim;
  ASSIGN_OR_RETURN(const Slice heads, ranks.Share("num_attention_heads", config.shape.heads));
  ASSIGN_OR_RETURN(const Slice kv_heads,
                   ranks.Share("num_key_value_heads", config.shape.kv_heads, /*replicate=*/true));
  const Slice hidden = Slice::All(config.hidden);

  Attention layer;
  layer.shape_ = {heads.count, kv_heads.count, dim, config.shape.window};
  layer.page_offset_ = page_offset;
  ASSIGN_OR_RETURN(layer.qkv_, Linear::Load(loader,
                                            {{name + ".q_proj", heads.Times(dim)},
                                             {name + ".k_proj", kv_heads.Times(dim)},
                                             {name + ".v_proj", kv_heads.Times(dim)}},
                                            hidden, config.qkv_bias));
  ASSIGN_OR_RETURN(layer.output_, Linear::Load(loader, {{name + ".o_proj", hidden}},
                                               heads.Times(dim), config.output_bias));
  if (const auto epsilon = config.head_norm_epsilon) {
    ASSIGN_OR_RETURN(layer.query_norm_, RmsNorm::Load(loader, name + ".q_norm", dim, *epsilon));
    ASSIGN_OR_RETURN(layer.key_norm_, RmsNorm::Load(loader, name + ".k_norm", dim, *epsilon));
  }
  return layer;
}

absl::Status Attention::AddTo(Tensor residual, Tensor x, Tensor rotation, Pass pass) const {
  const KvView cache = {pass.cache.data + page_offset_, pass.cache.page_stride};
  const HeadNorms norms = {query_norm_.weight.values, key_norm_.weight.values, key_norm_.epsilon};
  const Tensor qkv = qkv_(pass, x);
  pass.backend.RotateAndStore(shape_, norms, rotation, qkv, cache);
  const Tensor attended = pass.Take(shape_.heads * shape_.head_dim);
  pass.backend.Attend(shape_, qkv, cache, attended);
  return output_.AddTo(residual, attended, pass);
}

}  // namespace tandem
