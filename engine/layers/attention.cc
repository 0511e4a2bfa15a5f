#include "engine/layers/attention.h"

#include "absl/status/status_macros.h"
#include "kernels/ops/heads.h"

namespace tandem {
namespace {

// Of each head's two runs of `dim` rows, the first (0) or the second (1).
std::vector<Part> HalfOfEachHead(const std::string& name, Slice heads, int dim, int half) {
  std::vector<Part> parts;
  parts.reserve(heads.count);
  for (int head = heads.first; head < heads.first + heads.count; ++head) {
    parts.push_back({name, Slice{2 * heads.whole, 2 * head + half, 1}.Times(dim)});
  }
  return parts;
}

}  // namespace

absl::StatusOr<Attention> Attention::Load(const ModelSource& source, const std::string& name,
                                          const AttentionConfig& config) {
  WeightLoader& loader = source.loader;
  const Communicator& ranks = source.ranks;
  const int dim = config.shape.head_dim;
  ASSIGN_OR_RETURN(const Slice heads, ranks.Share("num_attention_heads", config.shape.heads));
  ASSIGN_OR_RETURN(const Slice kv_heads,
                   ranks.Share("num_key_value_heads", config.shape.kv_heads, /*replicate=*/true));
  const int hidden = config.hidden;

  Attention layer;
  layer.shape_ = config.shape;
  layer.shape_.heads = heads.count;
  layer.shape_.kv_heads = kv_heads.count;
  layer.shape_.fp8_cache = source.fp8_cache;
  layer.page_part_ = source.layout.AddPagePart({source.backend.KvBytesPerPage(layer.shape_),
                                                config.stores_context ? 0 : config.shape.window});
  const std::string queries = name + ".q_proj";
  std::vector<Part> qkv = {{queries, heads.Times(dim)}};
  if (config.output_gate) {
    qkv = HalfOfEachHead(queries, heads, dim, 0);
    ASSIGN_OR_RETURN(layer.gate_, Linear::Load(loader, HalfOfEachHead(queries, heads, dim, 1),
                                               hidden, config.qkv_bias));
  }
  qkv.push_back({name + ".k_proj", kv_heads.Times(dim)});
  qkv.push_back({name + ".v_proj", kv_heads.Times(dim)});
  ASSIGN_OR_RETURN(layer.qkv_, Linear::Load(loader, qkv, hidden, config.qkv_bias));
  if (config.stores_context) {
    ASSIGN_OR_RETURN(layer.context_kv_,
                     Linear::Load(loader, {qkv.end() - 2, qkv.end()}, hidden, config.qkv_bias));
  }
  ASSIGN_OR_RETURN(layer.output_, OutputLinear::Load(loader, ranks, name + ".o_proj", hidden,
                                                     heads.whole * dim, config.output_bias));
  if (const auto epsilon = config.head_norm_epsilon) {
    const auto load = [&](const char* module) {
      return RmsNorm::Load(loader, name + module, dim, *epsilon, config.head_norm_offset);
    };
    ASSIGN_OR_RETURN(layer.query_norm_, load(".q_norm"));
    ASSIGN_OR_RETURN(layer.key_norm_, load(".k_norm"));
  }
  return layer;
}

void Attention::StoreContext(Tensor x, Tensor rotation, Pass pass) const {
  const AttentionShape no_queries = {
      .kv_heads = shape_.kv_heads, .head_dim = shape_.head_dim, .fp8_cache = shape_.fp8_cache};
  const Tensor kv = context_kv_(pass, x);
  const KvView cache = pass.Pages(page_part_);
  pass.backend.RotateAndStore(no_queries, head_norms(), rotation, kv, cache);
}

absl::StatusOr<Tensor> Attention::OwnColumns(Pass& pass, Tensor x, Tensor rotation) const {
  const Tensor qkv = qkv_(pass, x);
  const Tensor gates = gate_ ? (*gate_)(pass, x) : Tensor();
  const KvView cache = pass.Pages(page_part_);
  pass.backend.RotateAndStore(shape_, head_norms(), rotation, qkv, cache);
  Tensor attended = pass.Take(shape_.heads * shape_.head_dim);
  if (!gate_) attended = pass.AsShareOfOperand(attended);
  pass.backend.Attend(shape_, qkv, cache, attended);
  if (gate_) pass.backend.heads().Gate(Heads::Of(gates), Heads::Of(attended));
  return output_(pass, attended);
}

}  // namespace tandem
