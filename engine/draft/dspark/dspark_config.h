#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "engine/checkpoint/config.h"
#include "engine/models/model.h"

namespace tandem {

// What a drafter's config says beside the sizes of its layers.
struct DsparkConfig {
  static constexpr int kEmbeddingTap = -1;

  // Fails, naming the key, unless the drafter fits `target`.
  static absl::StatusOr<DsparkConfig> Read(const Config& config, const Model& target);

  bool dense = false;  // Or else DeepSeek V4's form.
  int hidden = 0;
  int vocab_size = 0;
  int draft_vocab_size = 0;
  int block_size = 0;
  TokenId mask_token = 0;
  std::vector<int> taps;  // The target's layers whose outputs it reads.
  int markov_rank = 0;    // 0 means no Markov head.
  bool gated_markov = false;
  bool has_confidence = true;
  bool confidence_reads_markov = true;
};

}  // namespace tandem
