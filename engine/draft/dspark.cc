#include "engine/draft/dspark.h"

#include <algorithm>
#include <utility>

#include "kernels/ops/hyper_connections.h"

namespace tandem {
namespace {

class DraftingModel : public Model {
 public:
  DraftingModel(std::unique_ptr<Model> target, Dspark drafter, const ModelSizes& sizes)
      : target_(std::move(target)), drafter_(std::move(drafter)), sizes_(sizes) {}

  const ModelSizes& sizes() const override { return sizes_; }
  const Vocabulary& vocabulary() const override { return target_->vocabulary(); }
  const Dspark* drafter() const override { return &drafter_; }

  absl::Status Forward(Pass pass, std::span<const int> logit_rows, Tensor logits) const override {
    return drafter_.Follow(*target_, pass, logit_rows, logits);
  }

  void Replay(Pass pass) const override {
    target_->Replay(pass);
    drafter_.Replay(pass);
  }

 private:
  const std::unique_ptr<Model> target_;
  const Dspark drafter_;
  const ModelSizes sizes_;
};

}  // namespace

absl::StatusOr<Dspark> Dspark::Load(const ModelSource& source, const Model& target,
                                    DraftCapture capture, ModelSizes& sizes) {
  Dspark dspark;
  dspark.capture_ = std::move(capture);
  dspark.vocabulary_ = target.vocabulary();
  ASSIGN_OR_RETURN(dspark.config_, DsparkConfig::Read(source.config, target));
  const DsparkConfig& config = dspark.config_;
  sizes.draft_block = config.block_size;
  ASSIGN_OR_RETURN(dspark.form_, (config.dense ? LoadDenseForm : LoadHyperForm)(source, sizes));
  RETURN_IF_ERROR(dspark.LoadEnds(source));
  RETURN_IF_ERROR(dspark.LoadMean(source.loader, sizes.width / config.hidden));
  // The taps, or a round's own two tensors, stay while the rest comes and goes.
  sizes.scratch_columns = static_cast<int>(config.taps.size() + 2) * config.hidden +
                          std::max({sizes.scratch_columns, dspark.form_.backbone->scratch_columns(),
                                    dspark.head_.scratch_columns()});
  return dspark;
}

absl::Status Dspark::LoadEnds(const ModelSource& source) {
  WeightLoader& loader = source.loader;
  const int hidden = config_.hidden;
  ASSIGN_OR_RETURN(projection_, Linear::Load(loader, {{form_.projection, Slice::All(hidden)}},
                                             Slice::All(hidden * config_.taps.size()),
                                             /*bias=*/false));
  ASSIGN_OR_RETURN(context_norm_,
                   RmsNorm::Load(loader, form_.context_norm, hidden, form_.norm_epsilon));
  ASSIGN_OR_RETURN(norm_, RmsNorm::Load(loader, form_.heads + "norm", hidden, form_.norm_epsilon));
  ASSIGN_OR_RETURN(head_, MarkovHead::Load(loader, config_, form_));
  if (!config_.dense) return absl::OkStatus();
  if (loader.Has("embed_tokens")) {
    RETURN_IF_ERROR(vocabulary_.LoadEmbedding(loader, "embed_tokens", hidden));
  }
  if (!loader.Has("lm_head") && config_.draft_vocab_size == config_.vocab_size) {
    return absl::OkStatus();
  }
  return vocabulary_.LoadHead(loader, source.ranks, "lm_head", config_.draft_vocab_size);
}

// A collapse weighs each stream by a sigmoid plus epsilon. These logits make the sigmoid 0.
absl::Status Dspark::LoadMean(WeightLoader& loader, int streams) {
  if (streams == 1) return absl::OkStatus();
  ASSIGN_OR_RETURN(mean_logits_, loader.MakeVector(std::vector<float>(streams, -80)));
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

absl::Status Dspark::Follow(const Model& target, Pass pass, std::span<const int> logit_rows,
                            Tensor logits) const {
  const Tensor taps = pass.Take(config_.hidden * config_.taps.size());
  const Tensor spare = pass.Take(config_.hidden);
  if (std::ranges::count(config_.taps, DsparkConfig::kEmbeddingTap) > 0) {
    RETURN_IF_ERROR(target.vocabulary().Embed(pass, spare));
    Tap(DsparkConfig::kEmbeddingTap, spare, spare, taps, pass.backend);
  }
  const auto tap = [&](int layer, Tensor output) {
    pass.tap(layer, output);
    Tap(layer, output, spare, taps, pass.backend);
  };
  RETURN_IF_ERROR(target.Forward({pass.backend, pass.ranks, pass.tokens, pass.ranges, pass.cache,
                                  pass.scratch, tap, pass.slots, pass.journal},
                                 logit_rows, logits));
  const Tensor context = projection_(pass, taps);
  pass.backend.RmsNorm(context, context_norm_.weight.values, context_norm_.epsilon, context);
  capture_("main_hidden", taps);
  capture_("main_x", context);
  form_.backbone->StoreContext(context, pass);
  return absl::OkStatus();
}

std::vector<TokenId> Dspark::Block(TokenId anchor) const {
  std::vector<TokenId> tokens(config_.block_size, config_.mask_token);
  tokens[0] = anchor;
  return tokens;
}

absl::StatusOr<Dspark::Blocks> Dspark::RunBlocks(Pass& pass, Tensor logits) const {
  const Tensor x = pass.Take(config_.hidden);
  RETURN_IF_ERROR(vocabulary_.Embed(pass, x));
  RETURN_IF_ERROR(form_.backbone->Run(x, pass, capture_));

  std::vector<int> by_place;
  for (int place = 0; place < config_.block_size; ++place) {
    for (const RowRange& range : pass.ranges) by_place.push_back(range.first_row + place);
  }
  logits.columns = config_.draft_vocab_size;
  const Blocks blocks = {.hidden = pass.Take(config_.hidden),
                         .logits = logits.Rows(0, x.rows),
                         .spare_logits = logits.Rows(x.rows, pass.ranges.size())};
  pass.backend.GatherRows(x, by_place, blocks.hidden);
  if (form_.confidence_after_norm) {
    pass.backend.RmsNorm(blocks.hidden, norm_.weight.values, norm_.epsilon, blocks.hidden);
  }
  capture_("x_collapsed", blocks.hidden);
  RETURN_IF_ERROR(vocabulary_.Logits(pass, x, by_place, norm_, blocks.logits));
  return blocks;
}

absl::StatusOr<std::unique_ptr<Model>> AttachDspark(std::unique_ptr<Model> target,
                                                    const ModelSource& source,
                                                    const DraftCapture& capture) {
  ModelSizes sizes = target->sizes();
  ASSIGN_OR_RETURN(Dspark drafter, Dspark::Load(source, *target, capture, sizes));
  return std::make_unique<DraftingModel>(std::move(target), std::move(drafter), sizes);
}

}  // namespace tandem
