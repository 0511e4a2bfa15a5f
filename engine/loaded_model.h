#pragma once

#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "engine/adapters/adaptable_product.h"
#include "engine/checkpoint/config.h"
#include "engine/draft/drafter.h"
#include "engine/model_sizes.h"
#include "engine/models/model.h"

namespace tandem {

// What each rank of one pipeline stage holds and needs.
struct StageShare {
  WeightTotals weights;
  ModelSizes sizes;
};

// One rank's weights, and what running them takes. It holds nothing of any sequence.
struct LoadedModel {
  // Model::Forward and Model::Replay, which also keep any drafter's state up to date.
  absl::Status Forward(const Pass& pass, std::span<const int> logit_rows, Tensor logits,
                       const DraftCapture& shown_to) const {
    if (drafter == nullptr) return model->Forward(pass, logit_rows, logits);
    return drafter->Forward(*model, pass, logit_rows, logits, shown_to);
  }

  void Replay(const Pass& pass) const {
    model->Replay(pass);
    if (drafter != nullptr && pass.stage.is_last()) drafter->Replay(pass);
  }

  std::string architecture;
  std::unique_ptr<Model> model;
  std::unique_ptr<EngineDrafter> drafter;  // May be null.
  DraftCapture capture;
  ModelSizes sizes;
  WeightTotals weights;
  std::vector<StageShare> stages;  // The last two for every stage, this rank's included.
  std::set<DType> matrix_types;    // Without those of the drafter, which changes no answer.
  std::vector<AdaptableProduct> adaptable;  // Likewise.
  std::shared_ptr<const Config> config;
};

}  // namespace tandem
