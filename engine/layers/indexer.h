#pragma once

#include <string>

#include "engine/layers/linear.h"
#include "kernels/ops/latent_attention.h"

namespace tandem {

// For all heads together, so that sums of a few such sizes fit an int.
inline constexpr int64_t kMaxHeadColumns = 1 << 24;

struct IndexerConfig {
  int heads = 0;
  int head_dim = 0;
  Pairing pairing = Pairing::kAdjacent;
};

// Chooses the positions that a row attends to, from a small cached key for each. Every rank holds
// all of it and computes the same bits, so the ranks agree without talking.
class Indexer {
 public:
  static absl::StatusOr<Indexer> Load(WeightLoader& loader, const std::string& name,
                                      const IndexerConfig& config, int hidden, int query_rank);

  size_t page_bytes(Backend& backend) const {
    return backend.latent().BytesPerPage({.width = config_.head_dim});
  }

  // What the products give. They are apart from Select so that each can run beside the attention's
  // own products of the same rows.
  struct Inputs {
    Tensor key;
    Tensor gains;
    Tensor queries;
  };
  Inputs FromHidden(Pass& pass, Tensor x) const { return {key_(pass, x), gains_(pass, x)}; }
  Tensor Key(Pass& pass, Tensor x) const { return key_(pass, x); }
  // `query_latent` is the attention's.
  Tensor Queries(Pass& pass, Tensor query_latent) const { return queries_(pass, query_latent); }

  // `key` is changed in place.
  void StoreKeys(Tensor key, Tensor rotation, KvView pages, LatentOps& ops) const;
  // Writes `selection` from the stored keys, less a sequence's first `skipped`.
  void Select(const Inputs& inputs, Tensor rotation, KvView pages, int skipped, LatentOps& ops,
              Selection selection) const;

 private:
  void Rotate(Heads heads, Tensor rotation, LatentOps& ops) const;

  IndexerConfig config_;
  Linear key_;
  Vector norm_weight_;
  Vector norm_bias_;
  Linear queries_;
  Linear gains_;
};

}  // namespace tandem
