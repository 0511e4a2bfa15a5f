#include "engine/draft/dspark/dspark.h"

#include <algorithm>

#include "engine/draft/dspark/markov_head.h"
#include "engine/layers/vocabulary.h"
#include "kernels/ops/hyper_connections.h"

namespace tandem {
namespace {

class Dspark : public EngineDrafter {
 public:
  absl::Status Load(const ModelSource& source, const Model& target);

  int block_size() const override { return config_.block_size; }
  std::vector<TokenId> Block(TokenId anchor) const override;
  absl::Status Forward(const Model& target, Pass pass, std::span<const int> logit_rows,
                       Tensor logits, const DraftCapture& capture) const override;
  void Replay(const Pass& pass) const override { form_.backbone->Replay(pass); }
  absl::StatusOr<std::vector<DraftBlock>> Propose(Pass pass, Tensor logits,
                                                  std::span<const RowJob> jobs,
                                                  const DraftCapture& capture) const override;

 private:
  absl::Status LoadEnds(const ModelSource& source);
  absl::Status LoadMean(WeightLoader& loader, int streams);
  // Copies the output of a layer to its places in `taps`.
  void Tap(int layer, Tensor output, Tensor mean, Tensor taps, Backend& backend) const;
  // Takes the taps of earlier pipeline stages, and hands on all so far, each by way of `spare`.
  absl::Status PassOnTaps(const Pass& pass, Tensor spare, Tensor taps) const;
  // The results lie in the pass's scratch and in `logits`.
  absl::StatusOr<MarkovHead::Blocks> RunBlocks(Pass& pass, Tensor logits,
                                               const DraftCapture& capture) const;

  DsparkConfig config_;
  DsparkForm form_;
  Vector mean_logits_;
  Linear projection_;
  RmsNorm context_norm_;
  Vocabulary vocabulary_;
  RmsNorm norm_;
  MarkovHead head_;
};

absl::Status Dspark::Load(const ModelSource& source, const Model& target) {
  vocabulary_ = target.vocabulary();
  ASSIGN_OR_RETURN(config_, DsparkConfig::Read(source.config, target));
  ASSIGN_OR_RETURN(form_, config_.dense() ? LoadDenseForm(source, config_)
                                          : LoadHyperForm(source, config_.block_size));
  RETURN_IF_ERROR(LoadEnds(source));
  return LoadMean(source.loader, target.shape().width / config_.hidden);
}

absl::Status Dspark::LoadEnds(const ModelSource& source) {
  WeightLoader& loader = source.loader;
  const int hidden = config_.hidden;
  ASSIGN_OR_RETURN(projection_, Linear::Load(loader, {{form_.projection, Slice::All(hidden)}},
                                             hidden * config_.taps.size(),
                                             /*bias=*/false));
  ASSIGN_OR_RETURN(context_norm_,
                   RmsNorm::Load(loader, form_.context_norm, hidden, form_.norm_epsilon));
  ASSIGN_OR_RETURN(norm_, RmsNorm::Load(loader, form_.heads + "norm", hidden, form_.norm_epsilon));
  ASSIGN_OR_RETURN(head_, MarkovHead::Load(loader, config_, form_));
  if (!config_.dense()) return absl::OkStatus();
  if (loader.Has("embed_tokens")) {
    RETURN_IF_ERROR(vocabulary_.LoadEmbedding(loader, "embed_tokens", hidden));
  }
  if (!loader.Has("lm_head") && config_.draft_vocab_size == config_.vocab_size) {
    return absl::OkStatus();
  }
  return vocabulary_.LoadHead(loader, source.ranks, "lm_head", config_.draft_vocab_size);
}

// A target with several residual streams is tapped at their mean. HyperOps::Collapse weighs each
// stream by a sigmoid plus epsilon, so it gives the mean with these logits, whose sigmoid is 0.
absl::Status Dspark::LoadMean(WeightLoader& loader, int streams) {
  if (streams == 1) return absl::OkStatus();
  ASSIGN_OR_RETURN(mean_logits_, loader.MakeCommonVector(std::vector<float>(streams, -80)));
  return absl::OkStatus();
}

void Dspark::Tap(int layer, Tensor output, Tensor mean, Tensor taps, Backend& backend) const {
  for (int i = 0; i < config_.taps.size(); ++i) {
    if (config_.taps[i] != layer) continue;
    if (const int streams = output.columns / mean.columns; streams > 1) {
      const Tensor logits = mean_logits_.values;
      backend.hyper().Collapse({.streams = streams,
                                .epsilon = 1.0F / streams,
                                .norm_epsilon = 1,
                                .base = logits,
                                .scale = {logits.data, 1, 1}},
                               output, /*products=*/{}, /*routes=*/{}, mean);
      output = mean;
    }
    backend.CopyColumns(output, 0, taps, i * output.columns, output.columns);
  }
}

absl::Status Dspark::PassOnTaps(const Pass& pass, Tensor spare, Tensor taps) const {
  const int width = spare.columns;
  for (int i = 0; i < config_.taps.size(); ++i) {
    const int layer = config_.taps[i];
    if (layer == DsparkConfig::kEmbeddingTap || layer >= pass.stage.end_layer) continue;
    if (layer < pass.stage.first_layer) {
      RETURN_IF_ERROR(pass.handoff->Take(spare));
      pass.backend.CopyColumns(spare, 0, taps, i * width, width);
    }
    if (pass.stage.is_last()) continue;
    pass.backend.CopyColumns(taps, i * width, spare, 0, width);
    pass.handoff->Give(spare);
  }
  return absl::OkStatus();
}

absl::Status Dspark::Forward(const Model& target, Pass pass, std::span<const int> logit_rows,
                             Tensor logits, const DraftCapture& capture) const {
  const Tensor taps = pass.Take(config_.hidden * config_.taps.size());
  const Tensor spare = pass.Take(config_.hidden);
  if (pass.stage.is_last() && std::ranges::count(config_.taps, DsparkConfig::kEmbeddingTap) > 0) {
    RETURN_IF_ERROR(target.vocabulary().Embed(pass, spare));
    Tap(DsparkConfig::kEmbeddingTap, spare, spare, taps, pass.backend);
  }
  const Pass::Tap tap = [&](int layer, Tensor output) {
    pass.ShowOutput(layer, output);
    Tap(layer, output, spare, taps, pass.backend);
  };
  Pass tapped = pass;
  tapped.tap = &tap;
  RETURN_IF_ERROR(target.Forward(tapped, logit_rows, logits));
  RETURN_IF_ERROR(PassOnTaps(pass, spare, taps));
  if (!pass.stage.is_last()) return absl::OkStatus();
  const Tensor context = projection_(pass, taps);
  context_norm_.Into(pass, context, context);
  capture("main_hidden", taps);
  capture("main_x", context);
  form_.backbone->StoreContext(context, pass);
  return absl::OkStatus();
}

std::vector<TokenId> Dspark::Block(TokenId anchor) const {
  std::vector<TokenId> tokens(config_.block_size, config_.mask_token);
  tokens[0] = anchor;
  return tokens;
}

absl::StatusOr<std::vector<DraftBlock>> Dspark::Propose(Pass pass, Tensor logits,
                                                        std::span<const RowJob> jobs,
                                                        const DraftCapture& capture) const {
  pass.backend.BeginPass(pass.ranges);
  const absl::StatusOr<MarkovHead::Blocks> blocks = RunBlocks(pass, logits, capture);
  pass.backend.EndPass();
  RETURN_IF_ERROR(blocks.status());
  if (jobs.empty()) return std::vector<DraftBlock>();
  return head_.Choose(pass, *blocks, jobs, capture);
}

absl::StatusOr<MarkovHead::Blocks> Dspark::RunBlocks(Pass& pass, Tensor logits,
                                                     const DraftCapture& capture) const {
  const Tensor x = pass.Take(config_.hidden);
  RETURN_IF_ERROR(vocabulary_.Embed(pass, x));
  RETURN_IF_ERROR(form_.backbone->Run(x, pass, capture));

  std::vector<int> by_place;
  for (int place = config_.first_predicting_row; place < config_.block_size; ++place) {
    for (const RowRange& range : pass.ranges) by_place.push_back(range.first_row + place);
  }
  const int rows = by_place.size();
  logits.columns = config_.draft_vocab_size;
  const MarkovHead::Blocks blocks = {.hidden = pass.Take(config_.hidden).Rows(0, rows),
                                     .logits = logits.Rows(0, rows),
                                     .spare_logits = logits.Rows(rows, pass.ranges.size())};
  pass.backend.GatherRows(x, by_place, blocks.hidden);
  if (form_.confidence_after_norm) {
    norm_.Into(pass, blocks.hidden, blocks.hidden);
  }
  capture("x_collapsed", blocks.hidden);
  RETURN_IF_ERROR(vocabulary_.Logits(pass, x, by_place, norm_, blocks.logits));
  return blocks;
}

}  // namespace

absl::StatusOr<std::unique_ptr<EngineDrafter>> LoadDspark(const ModelSource& source,
                                                          const Model& target) {
  auto drafter = std::make_unique<Dspark>();
  RETURN_IF_ERROR(drafter->Load(source, target));
  return drafter;
}

}  // namespace tandem
