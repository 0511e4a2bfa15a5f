#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/checkpoint/config.h"
#include "engine/layers/indexer.h"
#include "engine/layers/linear.h"
#include "engine/layers/model_source.h"
#include "engine/layers/rms_norm.h"
#include "kernels/ops/latent_attention.h"

namespace tandem {

struct LatentAttentionConfig {
  // Reads the sizes, which every family spells alike. Errors go to the config's status.
  static LatentAttentionConfig Read(const Config& config);

  int hidden = 0;
  int heads = 0;       // Of the whole layer, before it is split over ranks.
  int query_rank = 0;  // 0 means that queries come straight from q_proj.
  int latent = 0;      // kv_lora_rank
  int nope = 0;        // The part of a head's key that comes from the latent.
  int rope = 0;        // The part that all heads share, and that may be rotated.
  int value = 0;
  float norm_epsilon = 1e-6;  // Of the two latents. In transformers it is not rms_norm_eps.
  float softmax_gain = 1;
  Pairing pairing = Pairing::kAdjacent;
  bool output_gate = false;  // The heads' outputs are multiplied by sigmoid(g_proj x).
  int skipped_keys = 0;      // As AttentionShape::skipped_keys, but those rows cannot attend.
  std::optional<IndexerConfig> indexer;  // If set, this layer makes the selection that it uses.
};

// Multi-head latent attention. It always takes the absorbed form: queries move into the latent
// space and results move out of it, so keys and values are never expanded.
class LatentAttention {
 public:
  static absl::StatusOr<LatentAttention> Load(const ModelSource& source, const std::string& name,
                                              const LatentAttentionConfig& config);

  // This rank's columns of the result, [rows, its Cover of hidden]. An empty
  // `rotation` rotates nothing. A layer with an indexer writes `selection`; any other reads it, and
  // an empty one is dense attention. A pass that `only_reads` stores and selects nothing.
  absl::StatusOr<Tensor> OwnColumns(Pass& pass, Tensor x, Tensor rotation, Selection selection,
                                    bool only_reads = false) const;
  // For a drafter's layer: writes the entries and the indexer's keys of `x`, and nothing else.
  void StoreContext(Tensor x, Tensor rotation, Pass pass) const;

 private:
  absl::Status LoadQueries(WeightLoader& loader, const std::string& name);
  absl::Status LoadOutputs(WeightLoader& loader, const Communicator& ranks,
                           const std::string& name);
  // Rows [first, first + count) of each of this rank's heads, which have `size` rows.
  std::vector<Part> OfEachHead(const std::string& name, int size, int first, int count) const;

  // `down` is the result of down_, and is changed in place.
  void StoreEntries(Heads down, Tensor rotation, KvView pages, LatentOps& ops) const;
  KvView IndexerPages(KvView pages) const { return {pages.data + entry_bytes_, pages.page_stride}; }

  int entry_width() const { return config_.latent + config_.rope; }
  EntryCache CacheIn(KvView pages) const {
    return {.pages = pages, .width = entry_width(), .fp8 = fp8_cache_};
  }

  LatentAttentionConfig config_;
  Slice heads_;
  bool fp8_cache_ = false;
  int page_part_ = 0;       // It holds the entries, and then any indexer's keys.
  size_t entry_bytes_ = 0;  // In each page.
  Linear down_;             // x -> the entry, then any query latent
  RmsNorm entry_norm_;
  RmsNorm query_norm_;
  Linear query_nope_;
  Linear query_rope_;
  Linear absorb_;  // For each head, nope -> latent
  Linear expand_;  // For each head, latent -> value
  std::optional<Linear> gate_;
  OutputLinear output_;
  std::optional<Indexer> indexer_;
};

}  // namespace tandem
