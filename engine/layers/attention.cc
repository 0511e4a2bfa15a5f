#include "engine/layers/attention.h"

#include <cmath>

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

  Attention layer;
  layer.shape_ = config.shape;
  layer.shape_.heads = heads.count;
  layer.shape_.kv_heads = kv_heads.count;
  layer.shape_.fp8_cache = source.fp8_cache;
  layer.rotates_ = config.rotates;
  layer.query_growth_ = config.query_growth;
  layer.stores_ = !config.shared_page_part;
  const PagePart pages = {source.backend.KvBytesPerPage(layer.shape_),
                          config.stores_context ? 0 : config.shape.window};
  layer.page_part_ =
      config.shared_page_part ? *config.shared_page_part : source.layout.AddPagePart(pages);

  RETURN_IF_ERROR(layer.LoadProjections(source, name, config, heads, kv_heads));
  ASSIGN_OR_RETURN(layer.output_, OutputLinear::Load(loader, ranks, name + ".o_proj", config.hidden,
                                                     heads.whole * dim, config.output_bias));
  if (config.head_norm_epsilon && config.norms_span_heads) {
    ASSIGN_OR_RETURN(layer.projection_norms_,
                     ProjectionNorms::Load(loader, name, heads.Times(dim), kv_heads.Times(dim),
                                           *config.head_norm_epsilon));
  } else {
    RETURN_IF_ERROR(layer.LoadHeadNorms(loader, name, config));
  }
  if (config.sinks) {
    ASSIGN_OR_RETURN(layer.sinks_, loader.LoadVector({{name + ".sinks", heads}}));
  }
  return layer;
}

absl::Status Attention::LoadProjections(const ModelSource& source, const std::string& name,
                                        const AttentionConfig& config, Slice heads,
                                        Slice kv_heads) {
  const auto load = [&](const std::vector<Part>& parts) {
    return Linear::Load(source.loader, parts, config.hidden, config.qkv_bias, {.adaptable = true});
  };
  const int dim = config.shape.head_dim;
  Part queries = {name + ".q_proj", heads.Times(dim)};
  Part keys = {name + ".k_proj", kv_heads.Times(dim)};
  Part values = {name + (config.keys_are_values ? ".k_proj" : ".v_proj"), keys.rows};
  if (config.norms_span_heads) keys.rows = source.ranks.Cover(keys.rows.whole);
  if (config.fused_qkv) {
    const int all_rows = queries.rows.whole + 2 * keys.rows.whole;
    int start = 0;
    for (Part* part : {&queries, &keys, &values}) {
      const Slice rows = part->rows;
      *part = {name + ".qkv_proj", rows.Within(all_rows, start)};
      start += rows.whole;
    }
  }

  std::vector<Part> qkv = {queries};
  if (config.output_gate) {
    qkv = HalfOfEachHead(queries.name, heads, dim, 0);
    ASSIGN_OR_RETURN(gate_, load(HalfOfEachHead(queries.name, heads, dim, 1)));
  }
  if (stores_) qkv.insert(qkv.end(), {keys, values});
  ASSIGN_OR_RETURN(qkv_, load(qkv));
  if (config.stores_context) {
    ASSIGN_OR_RETURN(context_kv_, load({keys, values}));
  }
  return absl::OkStatus();
}

absl::Status Attention::LoadHeadNorms(WeightLoader& loader, const std::string& name,
                                      const AttentionConfig& config) {
  if (!config.head_norm_epsilon) return absl::OkStatus();
  const int dim = config.shape.head_dim;
  const auto load = [&](const char* module, float factor) {
    return RmsNorm::Load(loader, name + module, dim, *config.head_norm_epsilon,
                         config.head_norm_offset, factor);
  };
  // The kernels divide scores by sqrt(head_dim). The queries' weights make up any difference.
  const float gain =
      config.score_scale == 0 ? 1 : config.score_scale * std::sqrt(static_cast<float>(dim));
  ASSIGN_OR_RETURN(query_norm_, load(".q_norm", gain));
  if (!stores_) return absl::OkStatus();
  ASSIGN_OR_RETURN(key_norm_, load(".k_norm", 1));
  if (config.value_norm) {
    ASSIGN_OR_RETURN(value_norm_, loader.MakeVector(std::vector<float>(dim, 1)));
  }
  return absl::OkStatus();
}

void Attention::StoreContext(Tensor x, Tensor rotation, Pass pass) const {
  const AttentionShape no_queries = {
      .kv_heads = shape_.kv_heads, .head_dim = shape_.head_dim, .fp8_cache = shape_.fp8_cache};
  const Tensor kv = context_kv_(pass, x);
  const KvView cache = pass.Pages(page_part_);
  pass.backend.RotateAndStore(no_queries, head_norms(), rotation, kv, cache);
}

absl::StatusOr<Tensor> Attention::OwnColumns(Pass& pass, Tensor x, Tensor rotation) const {
  Tensor qkv = qkv_(pass, x);
  const Tensor gates = gate_ ? (*gate_)(pass, x) : Tensor();
  if (projection_norms_) {
    ASSIGN_OR_RETURN(qkv, (*projection_norms_)(pass, qkv));
  }
  const KvView cache = pass.Pages(page_part_);
  AttentionShape projected = shape_;
  if (!stores_) projected.kv_heads = 0;
  pass.backend.RotateAndStore(projected, head_norms(), rotates_ ? rotation : Tensor(), qkv, cache);
  Tensor attended = pass.Take(shape_.heads * shape_.head_dim);
  if (!gate_) attended = pass.AsShareOfOperand(attended);
  pass.backend.Attend(shape_, qkv, cache, sinks_.values, attended);
  if (gate_) pass.backend.heads().Gate(Heads::Of(gates), Heads::Of(attended));
  return output_(pass, attended);
}

}  // namespace tandem
