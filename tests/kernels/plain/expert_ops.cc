#include "kernels/ops/experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/kernels/plain/context.h"

namespace tandem::plain {
namespace {

using Doubles = std::vector<double>;

Doubles Scores(ExpertScore kind, std::span<const float> logits) {
  double total = 0;
  for (const double logit : logits) total += std::exp(logit);
  Doubles scores;
  for (const double logit : logits) {
    const double grown = std::exp(logit);
    scores.push_back(kind == ExpertScore::kSoftmax   ? grown / total
                     : kind == ExpertScore::kSigmoid ? grown / (1 + grown)
                                                     : std::sqrt(std::log1p(grown)));
  }
  return scores;
}

// Indices by falling value, the lower first among equals.
std::vector<int> Ranking(const Doubles& values) {
  std::vector<int> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int a, int b) { return values[a] > values[b]; });
  return order;
}

std::vector<int> Choose(const Routing& routing, Doubles scores, Tensor bias) {
  for (int i = 0; i < bias.columns; ++i) scores[i] += bias.data[i];
  const int size = routing.experts / routing.groups;
  std::vector<int> order = Ranking(scores);
  Doubles sums(routing.groups);
  std::vector<int> seen(routing.groups);
  for (const int expert : order) {
    if (++seen[expert / size] <= 2) sums[expert / size] += scores[expert];
  }
  const std::vector<int> groups = Ranking(sums);
  for (const int group : std::span(groups).subspan(routing.chosen_groups)) {
    std::erase_if(order, [&](int expert) { return expert / size == group; });
  }
  order.resize(routing.chosen);
  return order;
}

class PlainExpertOps : public ExpertOps {
 public:
  void Route(const Routing& routing, Tensor logits, const RouterTables& tables, bool choose,
             ExpertChoices choices) override {
    for (int row = 0; row < logits.rows; ++row) {
      const Doubles scores = Scores(routing.score, {logits.row(row), logits.row(row + 1)});
      float* experts = choices.experts.row(row);
      if (choose) std::ranges::copy(Choose(routing, scores, tables.bias), experts);
      double total = 0;
      for (int i = 0; i < routing.chosen; ++i) total += scores[experts[i]];
      for (int i = 0; i < routing.chosen; ++i) {
        choices.weights.row(row)[i] =
            routing.scale * scores[experts[i]] / (routing.normalize ? total : 1);
        if (tables.scales.data != nullptr) {
          choices.weights.row(row)[i] *= tables.scales.data[static_cast<int>(experts[i])];
        }
      }
    }
  }

  void Activate(Tensor in, Tensor experts, const ExpertWeights& gate_up, Tensor /*order*/,
                Tensor inner) override {
    for (int choice = 0; choice < inner.rows; ++choice) {
      static_cast<const PlainMatrix&>(gate_up.matrices)
          .Apply(experts.data[choice], in.row(choice / experts.columns), gate_up.biases.data,
                 inner.row(choice));
    }
  }

  void Combine(Tensor inner, ExpertChoices choices, const ExpertWeights& down, Tensor /*order*/,
               Tensor /*scratch*/, Tensor out) override {
    std::vector<float> result(out.columns);
    std::fill_n(out.data, out.size(), 0.0F);
    for (int choice = 0; choice < inner.rows; ++choice) {
      static_cast<const PlainMatrix&>(down.matrices)
          .Apply(choices.experts.data[choice], inner.row(choice), down.biases.data, result.data());
      float* sum = out.row(choice / choices.experts.columns);
      for (int j = 0; j < out.columns; ++j) sum[j] += choices.weights.data[choice] * result[j];
    }
  }

  void GateRows(Tensor gates, Tensor values) override {
    for (size_t i = 0; i < values.size(); ++i) {
      values.data[i] /= 1 + std::exp(-double{gates.data[i / values.columns]});
    }
  }
};

}  // namespace

std::shared_ptr<ExpertOps> NewExpertOps(Context& /*context*/) {
  return std::make_shared<PlainExpertOps>();
}

}  // namespace tandem::plain
