#include "engine/draft/dspark/dspark_config.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "engine/layers/vocabulary.h"

namespace tandem {
namespace {

constexpr int kMaxBlockSize = 31;
constexpr int kMaxMarkovRank = 1 << 16;
constexpr size_t kMaxTaps = 64;
constexpr int kMaxTappedWidth = 1 << 22;    // Keeps a row of all taps within an int.
constexpr int kMaxReducedTarget = 1 << 24;  // The offsets in d2t pass through float32.

void RequireEqual(const Config& config, std::string_view key, int targets) {
  if (config.Int(key, targets) != targets) {
    config.Refuse(key, absl::StrCat("the target's is ", targets));
  }
}

std::vector<int> ReadTaps(const Config& config, const std::string& key, int layers) {
  std::vector<int> taps = config.Ints(key, DsparkConfig::kEmbeddingTap);
  if (taps.empty() || taps.size() > kMaxTaps || std::ranges::max(taps) >= layers) {
    config.Refuse(
        key, absl::StrCat("it must name 1 to ", kMaxTaps, " of the target's ", layers, " layers"));
  }
  return taps;
}

void ReadDenseHeads(const Config& config, DsparkConfig& dspark) {
  dspark.draft_vocab_size =
      config.IntUpTo("draft_vocab_size", dspark.vocab_size, dspark.vocab_size);
  if (dspark.draft_vocab_size < dspark.vocab_size && dspark.vocab_size > kMaxReducedTarget) {
    config.Refuse("draft_vocab_size",
                  absl::StrCat("it needs a vocab_size of at most ", kMaxReducedTarget));
  }
  const std::string type = config.String("markov_head_type", "vanilla");
  if (type != "vanilla" && type != "gated") {
    config.Refuse("markov_head_type", "vanilla and gated are supported");
  }
  dspark.gated_markov = type == "gated";
  dspark.has_confidence = config.Bool("enable_confidence_head", true);
  dspark.confidence_reads_markov = config.Bool("confidence_head_with_markov", true);
}

}  // namespace

absl::StatusOr<DsparkConfig> DsparkConfig::Read(const Config& config, const Model& target) {
  const ModelShape& shape = target.shape();
  const std::vector<std::string> names = config.Strings("architectures");
  DsparkConfig dspark = {.dense = !names.empty() && names[0] == "Qwen3DSparkModel",
                         .hidden = target.vocabulary().hidden(),
                         .vocab_size = shape.vocab_size,
                         .draft_vocab_size = shape.vocab_size};
  if (!dspark.dense && !config.Has("dspark_block_size")) {
    config.Refuse("architectures",
                  "a worker drafts with Qwen3DSparkModel, or with DeepSeek V4 if it has "
                  "dspark_block_size; other models draft on workers of their own (see "
                  "--draft-workers)");
    return config.status();
  }
  RequireEqual(config, "vocab_size", shape.vocab_size);
  RequireEqual(config, "hidden_size", dspark.hidden);
  if (dspark.hidden > kMaxTappedWidth) {
    config.Refuse("hidden_size",
                  absl::StrCat("with a drafter it can be at most ", kMaxTappedWidth));
  }
  RequireEqual(config, dspark.dense ? "num_target_layers" : "num_hidden_layers", shape.layers);
  const std::string prefix = dspark.dense ? "" : "dspark_";
  dspark.block_size = config.IntUpTo(prefix + "block_size", kMaxBlockSize);
  dspark.mask_token = config.IntUpTo(dspark.dense ? "mask_token_id" : "dspark_noise_token_id",
                                     shape.vocab_size - 1, {}, 0);
  dspark.taps = ReadTaps(config, prefix + "target_layer_ids", shape.layers);
  dspark.markov_rank = config.IntUpTo(prefix + "markov_rank", kMaxMarkovRank, {}, 0);
  if (dspark.dense) ReadDenseHeads(config, dspark);
  RETURN_IF_ERROR(config.status());
  return dspark;
}

}  // namespace tandem
