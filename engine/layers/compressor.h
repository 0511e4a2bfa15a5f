#pragma once

#include <string>

#include "engine/layers/hyper_source.h"
#include "engine/layers/linear.h"
#include "engine/layers/rms_norm.h"

namespace tandem {

// Turns the adjacent pairs among the last rotation.columns values of each head, in place.
void RotateEnds(const Pass& pass, Heads heads, Tensor rotation);

struct CompressorConfig {
  int hidden = 0;
  int width = 0;  // Of an entry.
  int ratio = 0;  // Tokens for each entry.
  bool overlap = false;
  float norm_epsilon = 0;
};

// Pools each run of tokens into one cached entry. Every rank does so alike.
class Compressor {
 public:
  static absl::StatusOr<Compressor> Load(const HyperSource& source, const std::string& name,
                                         const CompressorConfig& config);

  // Stores the entries that the pass completes, and returns the cache. `rotation` is that of the
  // position ratio - 1 before each row's: an entry stands where its run began.
  EntryCache Append(Tensor x, Tensor rotation, Pass pass) const;
  void Replay(const Pass& pass) const { pending_.Replay(pass); }

 private:
  Linear values_and_gates_;
  Vector gate_bias_;
  Pooling pooling_;
  RmsNorm norm_;
  SlidingRows pending_;
  PagedEntries entries_;
};

}  // namespace tandem
