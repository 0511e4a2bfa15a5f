#include "kernels/ops/experts.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>

#include "kernels/cpu/context.h"
#include "kernels/cpu/hyper_kernels.h"
#include "kernels/cpu/matmul.h"
#include "kernels/ops/routing_math.h"

namespace tandem::cpu {
namespace {

constexpr int kRoutedRowGrain = 4;
constexpr float kLowest = std::numeric_limits<float>::lowest();

// The index of the largest value, the first among equals, which is then struck out.
int TakeBest(std::span<float> values) {
  const auto best = std::ranges::max_element(values);
  *best = -INFINITY;
  return best - values.begin();
}

void KeepBestGroups(const Routing& routing, std::span<float> ranks) {
  const int size = routing.experts / routing.groups;
  std::array<float, kMaxExperts> sums;
  for (int group = 0; group < routing.groups; ++group) {
    std::array<float, 2> best;
    std::ranges::partial_sort_copy(ranks.subspan(group * size, size), best, std::greater());
    sums[group] = std::max(kLowest, best[0] + best[1]);
  }
  for (int i = 0; i < routing.chosen_groups; ++i) TakeBest(std::span(sums).first(routing.groups));
  for (int group = 0; group < routing.groups; ++group) {
    if (sums[group] >= kLowest) std::ranges::fill(ranks.subspan(group * size, size), -INFINITY);
  }
}

void Choose(const Routing& routing, std::span<const float> scores, const float* bias,
            float* experts) {
  std::array<float, kMaxExperts> storage;
  const std::span<float> ranks(storage.data(), scores.size());
  for (size_t i = 0; i < ranks.size(); ++i) {
    // Even NaN ranks above an expert that is struck out.
    ranks[i] = std::max(kLowest, scores[i] + (bias != nullptr ? bias[i] : 0));
  }
  if (routing.chosen_groups < routing.groups) KeepBestGroups(routing, ranks);
  for (int i = 0; i < routing.chosen; ++i) experts[i] = TakeBest(ranks);
}

void Score(ExpertScore kind, const float* logits, std::span<float> scores) {
  const float largest = *std::max_element(logits, logits + scores.size());
  for (size_t i = 0; i < scores.size(); ++i) scores[i] = ScoreOf(kind, logits[i], largest);
  if (kind != ExpertScore::kSoftmax) return;
  const float total = std::accumulate(scores.begin(), scores.end(), 0.0F);
  for (float& score : scores) score /= total;
}

class CpuExpertOps : public ExpertOps {
 public:
  explicit CpuExpertOps(Context& context) : context_(context) {}

  void Route(const Routing& routing, Tensor logits, const RouterTables& tables, bool choose,
             ExpertChoices choices) override {
    context_.pool.RunGrouped(logits.rows, kRoutedRowGrain, [&](int row) {
      std::array<float, kMaxExperts> storage;
      const std::span<float> scores(storage.data(), routing.experts);
      Score(routing.score, logits.row(row), scores);
      float* experts = choices.experts.row(row);
      if (choose) Choose(routing, scores, tables.bias.data, experts);
      const auto score = [&](int i) { return scores[static_cast<int>(experts[i])]; };
      float total = 0;
      for (int i = 0; i < routing.chosen; ++i) total += score(i);
      for (int i = 0; i < routing.chosen; ++i) {
        const float weight = WeightOf(routing, score(i), total);
        choices.weights.row(row)[i] =
            Scaled(weight, tables.scales.data, static_cast<int>(experts[i]));
      }
    });
  }

  void Activate(Tensor in, Tensor experts, const ExpertWeights& gate_up, Tensor /*order*/,
                Tensor inner) override {
    Multiply(in, experts, experts.columns, gate_up, inner);
  }

  void Combine(Tensor inner, ExpertChoices choices, const ExpertWeights& down, Tensor /*order*/,
               Tensor scratch, Tensor out) override {
    const int chosen = choices.experts.columns;
    Multiply(inner, choices.experts, /*fan_out=*/1, down, scratch);
    context_.pool.RunGrouped(out.rows, kRoutedRowGrain, [&](int row) {
      CollapseRow(choices.weights.row(row), scratch.row(row * chosen), chosen, out.columns,
                  out.row(row));
    });
  }

  void GateRows(Tensor gates, Tensor values) override {
    context_.pool.RunGrouped(values.rows, kRowGrain, [&](int row) {
      const float gate = Logistic(gates.data[row]);
      CollapseRow(&gate, values.row(row), 1, values.columns, values.row(row));
    });
  }

 private:
  void Multiply(Tensor in, Tensor experts, int fan_out, const ExpertWeights& weights, Tensor out) {
    GroupByExpert(experts, weights.matrices.shape().count);
    const auto& packed = static_cast<const PackedMatrix&>(weights.matrices);
    const RowGroups groups = {order_, ends_, fan_out};
    MatMul({in, packed, weights.biases, out, context_.precision, groups}, scratch_, context_.pool);
  }

  // A counting sort.
  void GroupByExpert(Tensor experts, int count) {
    const auto expert = [&](size_t choice) { return static_cast<int>(experts.data[choice]); };
    ends_.assign(count, 0);
    for (size_t choice = 0; choice < experts.size(); ++choice) ++ends_[expert(choice)];
    std::exclusive_scan(ends_.begin(), ends_.end(), ends_.begin(), 0);
    order_.resize(experts.size());
    for (size_t choice = 0; choice < experts.size(); ++choice) {
      order_[ends_[expert(choice)]++] = choice;
    }
  }

  Context& context_;
  std::vector<int> order_;  // See RowGroups.
  std::vector<int> ends_;
  MatMulScratch scratch_;
};

}  // namespace

std::shared_ptr<ExpertOps> NewExpertOps(Context& context) {
  return std::make_shared<CpuExpertOps>(context);
}

}  // namespace tandem::cpu
