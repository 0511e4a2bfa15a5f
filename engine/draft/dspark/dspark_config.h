#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "engine/checkpoint/config.h"
#include "engine/models/model.h"

namespace tandem {

// Whose way of describing a drafter a config follows.
enum class DsparkLayout {
  kDeepSpec,  // Or SpecForge's, which differs only in nesting some keys.
  kSpeculators,
  kDeepSeekV4,
};

// What a drafter's config says beside the sizes of its layers.
struct DsparkConfig {
  static constexpr int kEmbeddingTap = -1;

  // Fails, naming the key, unless the drafter fits `target`.
  static absl::StatusOr<DsparkConfig> Read(const Config& config, const Model& target);

  bool dense() const { return layout != DsparkLayout::kDeepSeekV4; }
  // The part of the drafter's config that describes its layers.
  Config Layers(const Config& config) const;

  DsparkLayout layout = DsparkLayout::kDeepSpec;
  int hidden = 0;
  int vocab_size = 0;
  int draft_vocab_size = 0;
  int block_size = 0;
  int first_predicting_row = 0;  // Of a block: 1 if the anchor's own row guesses nothing.
  TokenId mask_token = 0;
  std::vector<int> taps;  // The target's layers whose outputs it reads.
  int markov_rank = 0;    // 0 means no Markov head.
  bool gated_markov = false;
  bool has_confidence = true;
  bool confidence_reads_markov = true;
};

}  // namespace tandem
