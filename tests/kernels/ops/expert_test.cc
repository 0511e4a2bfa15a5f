// Routing and mixtures of experts, against their plain twins.

#include <gtest/gtest.h>

#include <algorithm>

#include "kernels/ops/experts.h"
#include "tests/kernels/harness.h"
#include "tests/kernels/random_matrix.h"

namespace tandem {
namespace {

struct Routed {
  Values experts;
  Values weights;
};

Routed Route(Device device, const Routing& routing, const Values& logits, const Values& bias,
             const Values& given = {}) {
  const int rows = logits.size() / routing.experts;
  const ExpertChoices choices = {
      given.empty() ? device.Poisoned(rows, routing.chosen) : device.Put(given, routing.chosen),
      device.Poisoned(rows, routing.chosen)};
  RouterTables tables;
  if (!bias.empty()) tables.bias = device.Put(bias, routing.experts);
  if (routing.experts % 2 != 0)
    tables.scales = device.Put(RandomValues(routing.experts, 3), routing.experts);
  device->experts().Route(routing, device.Put(logits, routing.experts), tables,
                          /*choose=*/given.empty(), choices);
  return {device.Read(choices.experts), device.Read(choices.weights)};
}

TEST_P(BackendTest, Routing) {
  constexpr int kRows = 9;
  for (const Routing routing : {Routing{1, 1},
                                {7, 7, ExpertScore::kSoftmax, 1, 1, false},
                                {128, 8, ExpertScore::kSoftmax},
                                {12, 3, ExpertScore::kSigmoid, 4, 2, true, 2.5},
                                {256, 8, ExpertScore::kSigmoid, 8, 4},
                                {70, 4, ExpertScore::kSigmoid, 35, 2},
                                {kMaxExperts, kMaxChosenExperts, ExpertScore::kSigmoid},
                                {37, 6, ExpertScore::kSqrtSoftplus, 1, 1, true, 1.5}}) {
    SCOPED_TRACE(routing.experts);
    const float deviation = routing.score == ExpertScore::kSqrtSoftplus ? 12 : 2;
    const Values logits = RandomValues(kRows * routing.experts, 1, deviation);
    const Values bias =
        routing.score == ExpertScore::kSoftmax ? Values() : RandomValues(routing.experts, 2, 0.2);
    Values table(kRows * routing.chosen);
    for (size_t i = 0; i < table.size(); ++i) table[i] = i * i % routing.experts;
    for (const Values& given : {Values(), table}) {
      const Routed expected = Route(Plain(), routing, logits, bias, given);
      const Routed actual = Route(Tested(), routing, logits, bias, given);
      EXPECT_EQ(actual.experts, expected.experts);
      EXPECT_TRUE(Near(actual.weights, expected.weights, 1e-6));
    }
  }
}

TEST_P(BackendTest, RoutingBreaksTiesByIndexAndSurvivesNan) {
  const Routing routing = {8, 3, ExpertScore::kSigmoid, 4, 2};
  EXPECT_EQ(Route(Tested(), routing, {0, 0, 0, 1, 1, 0, 0, 1}, {}).experts, (Values{3, 4, 2}));
  EXPECT_EQ(Route(Tested(), routing, Values(8, NAN), {}).experts, (Values{0, 1, 2}));
}

Values Mix(Device device, const MatrixShape& down_shape, int chosen, int rows, int chunk) {
  const int hidden = down_shape.rows;
  MatrixShape gate_up_shape = down_shape;
  gate_up_shape.rows = 2 * down_shape.columns;
  gate_up_shape.columns = hidden;
  gate_up_shape.gated = true;
  if (chosen == 3) gate_up_shape.activation = {.limit = 2, .slope = 1.7, .value_offset = 1};
  const auto gate_up = RandomMatrix(device, gate_up_shape, 1);
  const auto down = RandomMatrix(device, down_shape, 2);
  Tensor gate_up_biases;
  Tensor down_biases;
  if (chosen % 2 != 0) {
    const auto biases = [&](int size) { return device.Put(RandomValues(size, 7, 0.3), size); };
    gate_up_biases = biases(down_shape.count * gate_up_shape.rows);
    down_biases = biases(down_shape.count * hidden);
  }
  // The last expert is in great demand, the first in none, and a row may name one twice.
  std::minstd_rand random(3);
  Values picks(rows * chosen);
  for (float& pick : picks) {
    pick = std::min<int>(1 + random() % (2 * down_shape.count), down_shape.count - 1);
  }
  const Tensor experts = device.Put(picks, chosen);
  const Tensor weights = device.Put(RandomValues(rows * chosen, 4, 0.5), chosen);
  const Tensor in = device.Put(RandomValues(rows * hidden, 5), hidden);
  const Tensor out = device.Poisoned(rows, hidden);
  for (int first = 0; first < rows; first += chunk) {
    const int count = std::min(chunk, rows - first);
    const ExpertChoices choices = {experts.Rows(first, count), weights.Rows(first, count)};
    const Tensor order = device.Poisoned(count, ExpertOps::OrderColumns(chosen));
    const Tensor inner = device.Poisoned(count * chosen, down_shape.columns);
    const Tensor scratch = device.Poisoned(count * chosen, hidden);
    device->experts().Activate(in.Rows(first, count), choices.experts, {*gate_up, gate_up_biases},
                               order, inner);
    device->experts().Combine(inner, choices, {*down, down_biases}, order, scratch,
                              out.Rows(first, count));
    for (const Tensor written : {order, inner, scratch}) device.Read(written);
  }
  device->experts().GateRows(device.Put(RandomValues(rows, 6), 1), out);
  return device.Read(out);
}

TEST_P(BackendTest, MixtureOfExperts) {
  const int rows = slow() ? 35 : 90;
  // The activations between the two products may be rounded to bfloat16.
  const float tolerance = precision() == Precision::kFloat32 ? 2e-5 : 1e-2;
  for (const auto& [down, chosen] : {std::pair{MatrixShape{7, 5, DType::kFloat32, false, {}, 2}, 1},
                                     {{70, 33, DType::kBFloat16, false, {}, 40}, 3},
                                     {{45, 70, DType::kFloat8, false, {}, 5, 64}, 2},
                                     {{64, 32, DType::kMxFloat4, false, {}, 4}, 4}}) {
    SCOPED_TRACE(down.rows);
    const Values whole = Mix(Tested(), down, chosen, rows, rows);
    ASSERT_TRUE(Near(whole, Mix(Plain(), down, chosen, rows, rows), tolerance));
    for (const int chunk : {1, 7, 27}) {
      if (slow() && chunk != 27) continue;
      ASSERT_EQ(Mix(Tested(1 + chunk / 7 % 2), down, chosen, rows, chunk), whole) << chunk;
    }
  }
}

}  // namespace
}  // namespace tandem
