#pragma once

#include <string>

#include "engine/layers/compressed_attention.h"
#include "engine/layers/experts.h"
#include "engine/layers/hyper_connection.h"

namespace tandem {

struct HyperBlockConfig {
  StreamMixing mixing;
  CompressedAttentionConfig attention;
  ExpertsConfig experts;
};

// One layer of DeepSeek V4: attention and then experts, each joined to the streams by a
// hyper-connection.
class HyperBlock {
 public:
  static absl::StatusOr<HyperBlock> Load(const HyperSource& source, const std::string& name,
                                         const HyperBlockConfig& config);

  // Updates `streams`, [rows, streams * hidden], alike on every rank.
  absl::Status Forward(Tensor streams, const Rotations& rotations, const Pass& pass) const;
  void Replay(const Pass& pass) const { attention_.Replay(pass); }
  const CompressedAttention& attention() const { return attention_; }

 private:
  struct Site {
    // Gives this rank's columns of its result.
    using Sublayer = absl::FunctionRef<absl::StatusOr<Tensor>(Pass& pass, Tensor x)>;

    absl::Status Apply(Tensor streams, Pass pass, Sublayer sublayer) const;

    HyperConnection connection;
    RmsNorm norm;
  };

  static absl::StatusOr<Site> LoadSite(WeightLoader& loader, const std::string& connection,
                                       const std::string& norm, const HyperBlockConfig& config);

  Site attention_site_;
  CompressedAttention attention_;
  Site experts_site_;
  Experts experts_;
};

}  // namespace tandem
