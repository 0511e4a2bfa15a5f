#include "engine/draft/dspark/markov_head.h"

#include <algorithm>
#include <cmath>

#include "kernels/ops/heads.h"

namespace tandem {

absl::StatusOr<MarkovHead> MarkovHead::Load(WeightLoader& loader, const DsparkConfig& config,
                                            const DsparkForm& form) {
  MarkovHead head;
  head.hidden_ = config.hidden;
  head.rank_ = config.markov_rank;
  head.confidence_reads_markov_ = config.confidence_reads_markov;
  const std::string markov = form.heads + "markov_head.";
  const int rank = head.rank_;
  const int joined = head.hidden_ + head.rank_;
  if (head.rank_ > 0) {
    ASSIGN_OR_RETURN(
        head.embedding_,
        loader.LoadMatrix({{markov + "markov_w1.weight", Slice::All(config.vocab_size)}}, rank));
    ASSIGN_OR_RETURN(
        head.to_bias_,
        loader.LoadMatrix({{markov + "markov_w2.weight", Slice::All(config.draft_vocab_size)}},
                          rank));
  }
  if (head.rank_ > 0 && config.gated_markov) {
    ASSIGN_OR_RETURN(head.gate_, Linear::Load(loader, {{markov + "gate_proj", Slice::All(rank)}},
                                              joined, /*bias=*/true));
  }
  if (config.has_confidence) {
    ASSIGN_OR_RETURN(head.confidence_,
                     Linear::Load(loader, {{form.heads + "confidence_head.proj", Slice::All(1)}},
                                  config.confidence_reads_markov ? joined : head.hidden_,
                                  /*bias=*/form.confidence_after_norm));
  }
  if (config.draft_vocab_size < config.vocab_size) {
    ASSIGN_OR_RETURN(head.reduced_,
                     ReducedVocabulary::Load(loader, config.draft_vocab_size, config.vocab_size));
  }
  return head;
}

absl::StatusOr<std::vector<DraftBlock>> MarkovHead::Choose(Pass pass, const Blocks& blocks,
                                                           std::span<const RowJob> first_jobs,
                                                           const DraftCapture& capture) const {
  const int count = first_jobs.size();
  pass.scratch.rows = count;
  std::vector<TokenId> previous;
  previous.reserve(count);
  for (const RowRange& range : pass.ranges) previous.push_back(pass.tokens[range.first_row]);
  std::vector<RowJob> jobs(first_jobs.begin(), first_jobs.end());
  for (RowJob& job : jobs) {
    job.candidates = 1;
    job.top_logprobs.reset();
  }
  std::vector<DraftBlock> drafts(count);
  for (int place = 0; place * count < blocks.logits.rows; ++place) {
    Pass step = pass;
    const Tensor logits = blocks.logits.Rows(place * count, count);
    const Tensor confidence_logits = AddBias(step, blocks.hidden.Rows(place * count, count),
                                             previous, logits, blocks.spare_logits, capture);
    ASSIGN_OR_RETURN(const auto tokens, Draw(pass.backend, logits, jobs));
    std::vector<float> confidence(count, 0);  // Even odds, without that head.
    if (confidence_) {
      ASSIGN_OR_RETURN(confidence, pass.backend.Download(confidence_logits));
    }
    for (int i = 0; i < count; ++i) {
      ++jobs[i].index;
      jobs[i].mask = {};
      // A row with no token to draw ends its draft.
      if (!tokens[i] || std::isnan(confidence[i]) || drafts[i].tokens.size() < place) continue;
      previous[i] = *tokens[i];
      drafts[i].tokens.push_back(*tokens[i]);
      drafts[i].confidence.push_back(1 / (1 + std::exp(-confidence[i])));
    }
  }
  return drafts;
}

Tensor MarkovHead::AddBias(Pass& pass, Tensor hidden, std::span<const TokenId> previous,
                           Tensor logits, Tensor bias, const DraftCapture& capture) const {
  Backend& backend = pass.backend;
  Tensor joined = hidden;
  capture("logits_pre", logits);
  if (rank_ > 0) {
    const Tensor embedded = pass.Take(rank_);
    backend.Embed(*embedding_, previous, {}, embedded);
    capture("markov_embed", embedded);
    joined = pass.Take(hidden_ + rank_);
    backend.CopyColumns(hidden, 0, joined, 0, hidden_);
    backend.CopyColumns(embedded, 0, joined, hidden_, rank_);
    if (gate_) backend.heads().Gate(Heads::Of((*gate_)(pass, joined)), Heads::Of(embedded));
    backend.MatMul(embedded, *to_bias_, /*bias=*/{}, bias);
    backend.Add(bias, logits);
  }
  capture("logits_post", logits);
  if (!confidence_) return {};
  const Tensor confidence = (*confidence_)(pass, confidence_reads_markov_ ? joined : hidden);
  capture("confidence", confidence);
  return confidence;
}

absl::StatusOr<std::vector<std::optional<TokenId>>> MarkovHead::Draw(
    Backend& backend, Tensor logits, std::span<const RowJob> jobs) const {
  std::vector<std::optional<TokenId>> tokens(jobs.size());
  if (reduced_) {
    ASSIGN_OR_RETURN(const std::vector<float> values, backend.Download(logits));
    for (size_t i = 0; i < jobs.size(); ++i) {
      tokens[i] =
          reduced_->Draw(std::span(values).subspan(i * logits.columns, logits.columns), jobs[i]);
    }
    return tokens;
  }
  std::vector<Tensor> rows(jobs.size());
  for (size_t i = 0; i < rows.size(); ++i) rows[i] = logits.Rows(i, 1);
  ASSIGN_OR_RETURN(const std::vector<ProcessedRow> results, backend.ProcessLogits(rows, jobs));
  for (size_t i = 0; i < rows.size(); ++i) {
    if (!results[i].candidates.empty()) tokens[i] = results[i].candidates[0].token;
  }
  return tokens;
}

}  // namespace tandem
