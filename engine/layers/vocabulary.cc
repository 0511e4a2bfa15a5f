#include "engine/layers/vocabulary.h"

#include "absl/status/status_macros.h"

namespace tandem {

absl::StatusOr<Vocabulary> Vocabulary::Load(const ModelSource& source, const std::string& embedding,
                                            const std::string& head, bool tied, int vocab_size,
                                            int hidden) {
  WeightLoader& loader = source.loader;
  // A tied matrix may have been saved under either name.
  const std::string input = tied ? loader.Spelling({embedding, head}) : embedding;
  if (tied) {
    ASSIGN_OR_RETURN(const bool differ, loader.Differ(embedding + ".weight", head + ".weight"));
    tied = !differ;
  }
  const auto load_table = [&] {
    return LoadTable(loader, source.ranks, input, vocab_size, hidden);
  };
  source.Enter(ModelSource::kEmbedding);
  ASSIGN_OR_RETURN(Vocabulary vocabulary, load_table());
  vocabulary.head_ = vocabulary.embedding_;

  source.Enter(ModelSource::kHead);
  // The last of several stages needs a copy of the embedding, as its head or for its drafter.
  if (source.ranks.stages() > 1 && (tied || source.has_drafter)) {
    ASSIGN_OR_RETURN(const Vocabulary copy, load_table());
    vocabulary.head_ = copy.embedding_;
    if (loader.holds()) vocabulary.embedding_ = copy.embedding_;
  }
  if (!tied) {
    RETURN_IF_ERROR(vocabulary.LoadHead(loader, source.ranks, head, vocab_size));
  }
  return vocabulary;
}

absl::StatusOr<Vocabulary> Vocabulary::LoadTable(WeightLoader& loader, const Communicator& ranks,
                                                 const std::string& embedding, int vocab_size,
                                                 int hidden) {
  Vocabulary vocabulary;
  vocabulary.share_ = ranks.Cover(vocab_size);
  vocabulary.first_embedded_ = vocabulary.share_.count * ranks.rank();
  RETURN_IF_ERROR(vocabulary.LoadEmbedding(loader, embedding, hidden));
  return vocabulary;
}

absl::Status Vocabulary::LoadEmbedding(WeightLoader& loader, const std::string& name, int hidden) {
  embedding_scale_ = 1;
  ASSIGN_OR_RETURN(embedding_, loader.LoadMatrix({{name + ".weight", share_}}, hidden,
                                                 {.for_int4 = DType::kInt8}));
  return absl::OkStatus();
}

absl::Status Vocabulary::LoadHead(WeightLoader& loader, const Communicator& ranks,
                                  const std::string& name, int tokens) {
  logit_bound_ = 0;
  ASSIGN_OR_RETURN(head_, loader.LoadMatrix({{name + ".weight", ranks.Cover(tokens)}}, hidden(),
                                            {.for_int4 = DType::kInt8}));
  return absl::OkStatus();
}

absl::Status Vocabulary::Embed(Pass pass, Tensor out) const {
  pass.backend.Embed(*embedding_, pass.tokens, {pass.winners, share_.first, first_embedded_}, out);
  RETURN_IF_ERROR(pass.ranks.Merge(pass.backend, out));
  if (embedding_scale_ != 1) pass.backend.Rescale(out, embedding_scale_, /*bound=*/0);
  return absl::OkStatus();
}

absl::Status Vocabulary::Logits(Pass pass, Tensor x, std::span<const int> rows, const RmsNorm& norm,
                                Tensor logits) const {
  if (rows.empty()) return absl::OkStatus();
  const Tensor chosen = pass.Take(x.columns).Rows(0, logits.rows);
  pass.backend.GatherRows(x, rows, chosen);
  norm.Into(pass, chosen, chosen);
  const Tensor own = {logits.data, logits.rows, head_->shape().rows};
  pass.backend.MatMul(chosen, *head_, /*bias=*/{}, own);
  if (logit_bound_ > 0) pass.backend.Rescale(own, /*factor=*/1, logit_bound_);
  return pass.ranks.JoinOnLeader(pass.backend, logits);
}

}  // namespace tandem
