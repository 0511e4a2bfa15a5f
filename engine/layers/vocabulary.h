#pragma once

#include <memory>
#include <span>
#include <string>

#include "engine/layers/model_source.h"
#include "engine/layers/rms_norm.h"

namespace tandem {

// The two ends of a model: the embedding and the output head. Each rank holds a share of the
// tokens.
class Vocabulary {
 public:
  // Names are those of modules. `tied` is tie_word_embeddings: one matrix serves as both, unless
  // the checkpoint stores two that differ, as fine-tuning tools may. transformers does the same.
  // It leaves `source` in the head.
  static absl::StatusOr<Vocabulary> Load(const ModelSource& source, const std::string& embedding,
                                         const std::string& head, bool tied, int vocab_size,
                                         int hidden);

  // One without a head.
  static absl::StatusOr<Vocabulary> LoadTable(WeightLoader& loader, const Communicator& ranks,
                                              const std::string& embedding, int vocab_size,
                                              int hidden);

  // These replace an end of a copy, for a drafter that brings its own. Its head may be narrower.
  absl::Status LoadEmbedding(WeightLoader& loader, const std::string& name, int hidden);
  absl::Status LoadHead(WeightLoader& loader, const Communicator& ranks, const std::string& name,
                        int tokens);

  void ScaleEmbeddings(float factor) { embedding_scale_ = factor; }
  // Logits become bound * tanh(logit / bound). 0 leaves them.
  void BoundLogits(float bound) { logit_bound_ = bound; }

  int hidden() const { return embedding_->shape().columns; }

  // Writes the embeddings of the pass's tokens to `out`.
  absl::Status Embed(Pass pass, Tensor out) const;
  // logits = head(norm(x[rows])), whole on the first rank.
  absl::Status Logits(Pass pass, Tensor x, std::span<const int> rows, const RmsNorm& norm,
                      Tensor logits) const;

 private:
  Slice share_;
  TokenId first_embedded_ = 0;  // The rank before this one embeds any that their shares both hold.
  std::shared_ptr<Matrix> embedding_;
  std::shared_ptr<Matrix> head_;
  float embedding_scale_ = 1;
  float logit_bound_ = 0;
};

}  // namespace tandem
