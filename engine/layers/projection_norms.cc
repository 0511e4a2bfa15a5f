#include "engine/layers/projection_norms.h"

#include "absl/status/status_macros.h"
#include "kernels/ops/heads.h"

namespace tandem {
namespace {

void NormalizeColumns(const Pass& pass, const RmsNorm& norm, Heads columns) {
  pass.backend.heads().Normalize(columns, norm.weight.values, /*bias=*/{}, norm.epsilon, columns);
}

// Joins the ranks' `own` columns, and writes the normalised columns `kept` where `own` starts in
// `out`.
absl::Status NormalizeJoined(Pass pass, const RmsNorm& norm, Heads own, Slice kept, Tensor out) {
  const Tensor part = pass.Take(own.width);
  pass.backend.CopyColumns(own.tensor, own.first, part, 0, own.width);
  ASSIGN_OR_RETURN(const Tensor whole, pass.Join(part, kept.whole));
  NormalizeColumns(pass, norm, Heads::Of(whole));
  pass.backend.CopyColumns(whole, kept.first, out, own.first, kept.count);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ProjectionNorms> ProjectionNorms::Load(WeightLoader& loader,
                                                      const std::string& attention, Slice queries,
                                                      Slice keys, float epsilon) {
  ProjectionNorms norms;
  norms.queries_ = queries;
  norms.keys_ = keys;
  ASSIGN_OR_RETURN(norms.query_norm_,
                   RmsNorm::Load(loader, attention + ".q_norm", queries.whole, epsilon));
  ASSIGN_OR_RETURN(norms.key_norm_,
                   RmsNorm::Load(loader, attention + ".k_norm", keys.whole, epsilon));
  return norms;
}

absl::StatusOr<Tensor> ProjectionNorms::operator()(Pass& pass, Tensor projected) const {
  const int first_value = projected.columns - keys_.count;
  const Heads own_queries = Heads::Of(projected).Columns(0, queries_.count);
  const Heads own_keys = Heads::Of(projected).Columns(queries_.count, first_value - queries_.count);
  if (queries_.count == queries_.whole) {
    NormalizeColumns(pass, query_norm_, own_queries);
    NormalizeColumns(pass, key_norm_, own_keys);
    return projected;
  }
  const Tensor qkv = pass.Take(queries_.count + 2 * keys_.count);
  RETURN_IF_ERROR(NormalizeJoined(pass, query_norm_, own_queries, queries_, qkv));
  RETURN_IF_ERROR(NormalizeJoined(pass, key_norm_, own_keys, keys_, qkv));
  pass.backend.CopyColumns(projected, first_value, qkv, qkv.columns - keys_.count, keys_.count);
  return qkv;
}

}  // namespace tandem
