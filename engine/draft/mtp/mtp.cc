// An MTP row joins the target's hidden state h at one position with the token x at the next. It is
// cached at the token's position, so a page depends on no token past its end, and can be shared:
//
//   position        0       1        2        3 (the anchor)   4
//   hidden states   h0      h1       h2
//   MTP rows        none    h0, x1   h1, x2   h2, x3           the last step's output, its draw
//   computed in     the target's passes       a round
//
// Any position may turn out to be a sequence's last, when drafts are rejected or a prefix is
// resumed. So the hidden states lie in the pages too, each rank holding a share of their columns.

#include "engine/draft/mtp/mtp.h"

#include <bit>
#include <cmath>
#include <numeric>

#include "engine/draft/mtp/mtp_layer.h"
#include "engine/layers/vocabulary.h"

namespace tandem {
namespace {

// Each step reads the whole output head, and is less often right than the one before.
constexpr int kMtpSteps = 3;

// One row of each range of a round that has a position before its anchor, `place` past the anchor.
std::vector<RowRange> OneRowOfEach(std::span<const RowRange> blocks, int place) {
  std::vector<RowRange> rows;
  for (const RowRange& block : blocks) {
    if (block.first_position == 0) continue;
    rows.push_back({static_cast<int>(rows.size()), 1, block.first_position + place, block.pages});
  }
  return rows;
}

// The leader's draws for one round, in the order of OneRowOfEach.
class MtpDraws {
 public:
  MtpDraws(std::span<const RowRange> blocks, std::span<const RowJob> jobs) : drafts_(jobs.size()) {
    for (size_t i = 0; i < jobs.size(); ++i) {
      if (blocks[i].first_position == 0) continue;
      owners_.push_back(i);
      RowJob& job = jobs_.emplace_back(jobs[i]);
      job.candidates = 1;
      job.top_logprobs = 0;
    }
  }

  // Draws step `step` of each draft from `logits`, and leaves the tokens in `winners`.
  absl::Status Draw(Backend& backend, int step, Tensor logits, Tensor winners) {
    if (jobs_.empty()) return absl::OkStatus();
    std::vector<Tensor> rows(jobs_.size());
    for (size_t i = 0; i < rows.size(); ++i) rows[i] = logits.Rows(i, 1);
    ASSIGN_OR_RETURN(const std::vector<ProcessedRow> results, backend.ProcessLogits(rows, jobs_));
    std::vector<float> tokens(jobs_.size());
    for (size_t i = 0; i < jobs_.size(); ++i) {
      ++jobs_[i].index;
      jobs_[i].mask = {};
      tokens[i] = std::bit_cast<float>(BestCandidate(results[i]));
      DraftBlock& draft = drafts_[owners_[i]];
      // A row with no token to draw ends its draft.
      if (results[i].candidates.empty() || std::ssize(draft.tokens) < step) continue;
      draft.tokens.push_back(results[i].candidates[0].token);
      draft.confidence.push_back(std::exp(results[i].candidates[0].logprob));
    }
    backend.Upload(tokens, winners);
    return absl::OkStatus();
  }

  const std::vector<DraftBlock>& drafts() const { return drafts_; }

 private:
  std::vector<DraftBlock> drafts_;  // For each block.
  std::vector<size_t> owners_;      // For each job, its block.
  std::vector<RowJob> jobs_;
};

class Mtp : public EngineDrafter {
 public:
  absl::Status Load(const ModelSource& source, const Model& target, const MtpSpec& mtp);

  int block_size() const override { return kMtpSteps; }
  std::vector<TokenId> Block(TokenId anchor) const override {
    return std::vector<TokenId>(kMtpSteps, anchor);
  }
  absl::Status Forward(const Model& target, Pass pass, std::span<const int> logit_rows,
                       Tensor logits, const DraftCapture& capture) const override;
  void Replay(const Pass& /*pass*/) const override {}
  absl::StatusOr<std::vector<DraftBlock>> Propose(Pass pass, Tensor logits,
                                                  std::span<const RowJob> jobs,
                                                  const DraftCapture& capture) const override;

 private:
  // What a round's steps hand on, with a row for each sequence.
  struct Carried {
    Tensor hidden;
    Tensor winners;  // [1, sequences] of TokenId
    Tensor logits;
    MtpLayer::Round layer;
  };

  EntryCache HiddenCache(const Pass& pass) const {
    return {pass.Pages(hidden_part_), own_columns_.count};
  }
  // For each row, the target's hidden state at the position before.
  absl::StatusOr<Tensor> PreviousHidden(Pass& pass) const;
  // The layer's input, from the pass's tokens and the hidden states that came before them.
  absl::StatusOr<Tensor> Project(Pass& pass, Tensor hidden) const;
  absl::Status RunStep(Pass pass, const Carried& carried, const DraftCapture& capture) const;

  Vocabulary vocabulary_;
  RmsNorm target_norm_;
  Slice own_columns_;  // Of the hidden states and of the projection.
  int hidden_part_ = 0;
  RmsNorm embedding_norm_;
  RmsNorm hidden_norm_;
  Linear projection_;
  MtpLayer layer_;
  RmsNorm output_norm_;
};

absl::Status Mtp::Load(const ModelSource& source, const Model& target, const MtpSpec& mtp) {
  const DecoderSpec& model = *target.spec();
  const auto load_norm = [&](const std::string& name) {
    return RmsNorm::Load(source.loader, name, model.hidden, model.norm_epsilon, model.norm_offset);
  };
  vocabulary_ = target.vocabulary();
  own_columns_ = source.ranks.Cover(model.hidden);
  ASSIGN_OR_RETURN(target_norm_, load_norm(model.prefix + "norm"));
  ASSIGN_OR_RETURN(embedding_norm_, load_norm(mtp.embedding_norm));
  ASSIGN_OR_RETURN(hidden_norm_, load_norm(mtp.hidden_norm));
  ASSIGN_OR_RETURN(projection_, Linear::Load(source.loader, {{mtp.projection, own_columns_}},
                                             2 * model.hidden, /*bias=*/false));
  ASSIGN_OR_RETURN(layer_, MtpLayer::Load(source, model, mtp));
  ASSIGN_OR_RETURN(output_norm_, load_norm(mtp.output_norm));
  hidden_part_ = source.layout.AddPagePart(
      {source.backend.latent().BytesPerPage({.width = own_columns_.count})});
  return absl::OkStatus();
}

absl::StatusOr<Tensor> Mtp::PreviousHidden(Pass& pass) const {
  const Tensor own = pass.Take(own_columns_.count);
  pass.backend.latent().LoadPrevious(HiddenCache(pass), own);
  return pass.Join(own, own_columns_.whole);
}

absl::StatusOr<Tensor> Mtp::Project(Pass& pass, Tensor hidden) const {
  const int width = hidden.columns;
  const Tensor embedded = pass.Take(width);
  RETURN_IF_ERROR(vocabulary_.Embed(pass, embedded));
  const Tensor joined = pass.Take(2 * width);
  pass.backend.CopyColumns(embedding_norm_(pass, embedded), 0, joined, 0, width);
  pass.backend.CopyColumns(hidden_norm_(pass, hidden), 0, joined, width, width);
  return pass.Join(projection_(pass, joined), width);
}

absl::Status Mtp::Forward(const Model& target, Pass pass, std::span<const int> logit_rows,
                          Tensor logits, const DraftCapture& capture) const {
  if (!pass.stage.is_last()) return target.Forward(pass, logit_rows, logits);
  const Tensor hidden = pass.Take(own_columns_.whole);
  const Pass::Tap tap = [&](int layer, Tensor output) {
    pass.ShowOutput(layer, output);
    if (layer + 1 < target.shape().layers) return;
    target_norm_.Into(pass, output, hidden);
  };
  Pass tapped = pass;
  tapped.tap = &tap;
  RETURN_IF_ERROR(target.Forward(tapped, logit_rows, logits));
  capture("main_hidden", hidden);

  // Every row reads its hidden state back from the cache, so chunks cannot change its rounding.
  pass.backend.latent().Store(Heads::Of(hidden).Columns(own_columns_.first, own_columns_.count),
                              HiddenCache(pass));
  ASSIGN_OR_RETURN(const Tensor previous, PreviousHidden(pass));
  ASSIGN_OR_RETURN(const Tensor x, Project(pass, previous));
  layer_.StoreContext(x, pass);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<DraftBlock>> Mtp::Propose(Pass pass, Tensor logits,
                                                     std::span<const RowJob> jobs,
                                                     const DraftCapture& capture) const {
  MtpDraws draws(pass.ranges, jobs);
  std::vector<TokenId> tokens;
  for (const RowRange& block : pass.ranges) {
    if (block.first_position > 0) tokens.push_back(pass.tokens[block.first_row]);
  }
  const int count = tokens.size();
  if (count == 0) return draws.drafts();
  pass.scratch.rows = count;
  Carried carried = {.hidden = pass.Take(own_columns_.whole),
                     .winners = {pass.Take(1).data, 1, count},
                     .logits = logits.Rows(0, count),
                     .layer = layer_.StartRound(pass)};

  for (int step = 0; step < kMtpSteps; ++step) {
    const int place = layer_.CachePlace(step);
    const std::vector<RowRange> rows = OneRowOfEach(pass.ranges, place);
    std::vector<std::vector<RowRange>> rows_by_group;
    for (const auto& blocks : pass.cache.ranges)
      rows_by_group.push_back(OneRowOfEach(blocks, place));
    Pass step_pass = pass;
    step_pass.tokens = tokens;
    step_pass.winners = reinterpret_cast<const TokenId*>(carried.winners.data);
    step_pass.ranges = rows;
    step_pass.cache.ranges = rows_by_group;
    carried.layer.step = step;

    pass.backend.BeginPass(rows);
    const absl::Status status = RunStep(step_pass, carried, capture);
    pass.backend.EndPass();
    RETURN_IF_ERROR(status);
    RETURN_IF_ERROR(draws.Draw(pass.backend, step, carried.logits, carried.winners));
    for (int i = 0; i < count; ++i) tokens[i] = WinnerOf(i);
  }
  return draws.drafts();
}

absl::Status Mtp::RunStep(Pass pass, const Carried& carried, const DraftCapture& capture) const {
  Tensor hidden = carried.hidden;
  if (carried.layer.step == 0) {
    ASSIGN_OR_RETURN(hidden, PreviousHidden(pass));
  } else {
    RETURN_IF_ERROR(pass.ranks.CopyFromLeader(pass.backend, carried.winners));
  }
  ASSIGN_OR_RETURN(const Tensor x, Project(pass, hidden));
  if (carried.layer.step == 0) capture("first_input", x);
  RETURN_IF_ERROR(layer_.Run(x, carried.layer, pass));
  capture("block_outs", x);
  output_norm_.Into(pass, x, carried.hidden);
  capture("x_collapsed", carried.hidden);

  std::vector<int> all_rows(x.rows);
  std::iota(all_rows.begin(), all_rows.end(), 0);
  RETURN_IF_ERROR(vocabulary_.Logits(pass, x, all_rows, output_norm_, carried.logits));
  capture("logits_pre", carried.logits);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<EngineDrafter>> LoadMtp(const ModelSource& source,
                                                       const Model& target,
                                                       std::string_view architecture) {
  ASSIGN_OR_RETURN(const MtpSpec spec, MtpSpec::Read(source, target, architecture));
  auto drafter = std::make_unique<Mtp>();
  RETURN_IF_ERROR(drafter->Load(source, target, spec));
  return drafter;
}

}  // namespace tandem
