#include "engine/layers/indexer.h"

#include "absl/status/status_macros.h"

namespace tandem {
namespace {

constexpr float kNormEpsilon = 1e-6;

}  // namespace

absl::StatusOr<Indexer> Indexer::Load(WeightLoader& loader, const std::string& name,
                                      const IndexerConfig& config, int hidden, int query_rank) {
  const auto linear = [&](const char* module, int outputs, int inputs) {
    return Linear::Load(loader, {{name + module, Slice::All(outputs)}}, inputs, false);
  };
  const Slice dim = Slice::All(config.head_dim);
  Indexer indexer;
  indexer.config_ = config;
  ASSIGN_OR_RETURN(indexer.key_, linear(".wk", config.head_dim, hidden));
  ASSIGN_OR_RETURN(indexer.norm_weight_, loader.LoadVector({{name + ".k_norm.weight", dim}}));
  ASSIGN_OR_RETURN(indexer.norm_bias_, loader.LoadVector({{name + ".k_norm.bias", dim}}));
  ASSIGN_OR_RETURN(indexer.queries_, linear(".wq_b", config.heads * config.head_dim, query_rank));
  ASSIGN_OR_RETURN(indexer.gains_, linear(".weights_proj", config.heads, hidden));
  return indexer;
}

// Here it is the first values of a head that turn; in the attention it is the last.
void Indexer::Rotate(Heads heads, Tensor rotation, LatentOps& ops) const {
  const Heads turning = heads.Columns(0, rotation.columns);
  ops.Rotate(turning, rotation, config_.pairing, turning);
}

void Indexer::StoreKeys(Tensor key, Tensor rotation, KvView pages, LatentOps& ops) const {
  const Heads head = Heads::Of(key);
  ops.Normalize(head, norm_weight_.values, norm_bias_.values, kNormEpsilon, head);
  Rotate(head, rotation, ops);
  ops.Store(head, {pages, config_.head_dim});
}

void Indexer::Select(const Inputs& inputs, Tensor rotation, KvView pages, int skipped,
                     LatentOps& ops, Selection selection) const {
  const Heads queries = Heads::Of(inputs.queries, config_.heads);
  Rotate(queries, rotation, ops);
  const EntryCache keys = {.pages = pages, .width = config_.head_dim, .skipped = skipped};
  // The scores' factor of 1 / sqrt(heads * head_dim) is left out, since it cannot change the order.
  ops.Select(queries, Heads::Of(inputs.gains), keys, selection);
}

}  // namespace tandem
