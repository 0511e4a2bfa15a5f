#include "engine/layers/vocabulary.h"

#include "absl/status/status_macros.h"

namespace tandem {

absl::StatusOr<Vocabulary> Vocabulary::Load(WeightLoader& loader, const Communicator& /*ranks*/,
                                            const std::string& embedding, const std::string& head,
                                            int vocab_size, int hidden) {
  const auto load = [&](const std::string& name) {
    return loader.LoadMatrix({{name + ".weight", Slice::All(vocab_size)}}, Slice::All(hidden));
  };
  Vocabulary vocabulary;
  ASSIGN_OR_RETURN(vocabulary.embedding_, load(embedding));
  vocabulary.head_ = vocabulary.embedding_;
  if (head != embedding) {
    ASSIGN_OR_RETURN(vocabulary.head_, load(head));
  }
  return vocabulary;
}

absl::Status Vocabulary::Embed(Pass pass, Tensor out) const {
  pass.backend.Embed(*embedding_, pass.tokens, out);
  return absl::OkStatus();
}

absl::Status Vocabulary::Logits(Pass pass, Tensor x, std::span<const int> rows, const RmsNorm& norm,
                                Tensor logits) const {
  if (rows.empty()) return absl::OkStatus();
  const Tensor chosen = pass.Take(x.columns).Rows(0, logits.rows);
  pass.backend.GatherRows(x, rows, chosen);
  pass.backend.RmsNorm(chosen, norm.weight.values, norm.epsilon, chosen);
  pass.backend.MatMul(chosen, *head_, /*bias=*/{}, logits);
  return absl::OkStatus();
}

}  // namespace tandem
