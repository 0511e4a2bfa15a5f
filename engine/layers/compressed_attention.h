#pragma once

#include <optional>
#include <string>

#include "engine/layers/compressor.h"

namespace tandem {

// What a layer's attention reads besides its window.
enum class Compression {
  kNone,
  kSparse,  // The entries that its indexer selects. They overlap.
  kHeavy,   // Every entry.
};

struct CompressedAttentionConfig {
  int hidden = 0;
  int heads = 0;
  int head_dim = 0;
  int query_rank = 0;
  int groups = 0;      // Of heads, each with its own first output projection.
  int group_rank = 0;  // The outputs of that.
  int window = 0;
  int index_heads = 0;
  int index_head_dim = 0;
  int index_top = 0;
  float norm_epsilon = 0;
  Compression compression = Compression::kNone;
  int ratio = 0;  // Tokens for each entry.
  // If set, the layer drafts: a range is a block of this many rows, which sees itself and the
  // window before it. Only StoreContext fills that window.
  int block = 0;
};

// From a RotationTable.
struct Rotations {
  Tensor forward;   // To each row's position.
  Tensor backward;  // The inverse of that.
  Tensor entry;     // As Compressor::Append takes it.
};

// Attention over a sliding window of tokens and over compressed entries of all that came before.
// Each of those is both key and value, for every head. The ranks share out the groups of heads, and
// each holds all of the state.
class CompressedAttention {
 public:
  static absl::StatusOr<CompressedAttention> Load(const HyperSource& source,
                                                  const std::string& name,
                                                  const CompressedAttentionConfig& config);

  // This rank's columns of the result, [rows, its Cover of hidden].
  absl::StatusOr<Tensor> OwnColumns(Pass& pass, Tensor x, const Rotations& rotations) const;
  void StoreContext(Tensor x, Tensor rotation, Pass pass) const;
  void Replay(const Pass& pass) const;

 private:
  struct Indexer {
    Compressor keys;
    Linear queries;
    Linear head_weights;
  };

  absl::Status LoadProjections(const HyperSource& source, const std::string& name);
  absl::Status LoadIndexer(const HyperSource& source, const std::string& name);
  CompressorConfig CompressorOf(int width) const;

  Tensor Keys(Pass& pass, Tensor projected, Tensor rotation) const;
  ListedEntries Window(Pass& pass, Tensor keys) const;
  void Select(Pass pass, Tensor x, Tensor latent, const Rotations& rotations, Selection out) const;
  absl::StatusOr<Tensor> Output(Pass& pass, Tensor attended, Tensor backward) const;

  CompressedAttentionConfig config_;
  int heads_ = 0;  // On this rank.
  Linear latent_and_key_;
  RmsNorm latent_norm_;
  RmsNorm key_norm_;
  Linear queries_;
  Vector sinks_;
  Linear by_group_;
  OutputLinear output_;
  SlidingRows window_;
  std::optional<Compressor> compressor_;
  std::optional<Indexer> indexer_;
};

}  // namespace tandem
