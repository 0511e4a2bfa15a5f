// Routing, grouped products and the quantised types, against their plain twins.

#include <gtest/gtest.h>

#include <algorithm>

#include "kernels/expert_ops.h"
#include "tests/kernels/harness.h"

namespace tandem {
namespace {

// Rows that keep the size of their inputs, with every code but the NaNs. Unless `fine_scales`,
// bfloat16 holds each weight exactly.
std::vector<std::byte> RandomCodes(const MatrixShape& shape, uint32_t seed, bool fine_scales) {
  const int rows = shape.count * shape.rows;
  const int exponent = std::ilogb(1 / std::sqrt(shape.columns));
  const bool float8 = shape.type == DType::kFloat8;
  std::minstd_rand random(seed);
  std::vector<std::byte> bytes(rows * shape.row_bytes());
  for (std::byte* at = bytes.data(); at < bytes.data() + bytes.size();) {
    for (size_t i = 0; i < shape.value_bytes(); ++i) {
      const int code = random() >> 8 & 255;
      *at++ = static_cast<std::byte>(float8 && code % 128 == 127 ? 0 : code);
    }
    for (int i = 0; i < shape.scales_per_row(); ++i, at += shape.scale_size()) {
      if (HasByteCodes(shape.type)) {
        const float scale =
            8 + (float8 ? random() % 8 : random() % 2 * 8) + (fine_scales ? 1.0F / 3 : 0);
        StoreValue(std::ldexp(scale, exponent - 10), DType::kFloat32, at);
      } else {
        *at = static_cast<std::byte>(124 + exponent + random() % 3);
      }
    }
  }
  return bytes;
}

std::unique_ptr<Matrix> RandomMatrix(Device& device, const MatrixShape& shape, uint32_t seed) {
  if (IsQuantized(shape.type)) return device.PutRows(RandomCodes(shape, seed, false), shape);
  const int count = shape.count * shape.rows * shape.columns;
  return device.PutMatrix(RandomValues(count, seed, 1 / std::sqrt(shape.columns)), shape);
}

// Multiples of 1/64, with 127/64 in every group of 32, which rounding to 8 bits leaves as they are.
Values ByteSizedValues(int rows, int columns) {
  Values values = RandomValues(rows * columns, 2, 2);
  for (int i = 0; i < values.size(); ++i) {
    const float steps = std::clamp(std::round(values[i] * 64), -127.0F, 127.0F);
    values[i] = (i % columns % 32 == 0 ? std::copysign(127.0F, steps) : steps) / 64;
  }
  return values;
}

Values Product(Device device, const MatrixShape& shape, int rows, int chunk) {
  const auto weights = RandomMatrix(device, shape, 1);
  const int columns = shape.count * shape.columns;
  const Tensor in =
      device.Put(shape.type == DType::kInt8 ? ByteSizedValues(rows * shape.count, shape.columns)
                                            : RandomValues(rows * columns, 2, 2),
                 columns);
  const Tensor out = device.Poisoned(rows, shape.count * shape.outputs());
  for (int first = 0; first < rows; first += chunk) {
    const int count = std::min(chunk, rows - first);
    device->MatMul(in.Rows(first, count), *weights, {}, out.Rows(first, count));
  }
  return device.Read(out);
}

TEST_P(BackendTest, MatMulOfStacksActivationsAndQuantizedTypes) {
  constexpr Activation kClamped = {.limit = 1};
  constexpr Activation kBounded = {.gate_bound = 1.5, .value_bound = 4};
  constexpr int kRows = 35;
  const int many = slow() ? 3 : 70;  // Enough to fill a GPU, which then takes its wide kernel.
  for (const MatrixShape shape : {MatrixShape{5, 7, DType::kFloat32, false, {}, many},
                                  {74, 40, DType::kBFloat16, true, kClamped, 2},
                                  {38, 33, DType::kFloat16, true, kBounded},
                                  {1, 1, DType::kFloat8, false, {}, many},
                                  {70, 301, DType::kFloat8, false, {}, 1, 128},
                                  {66, 200, DType::kFloat8, true, kClamped, 2, 96},
                                  {9, 1100, DType::kFloat8},
                                  {3, 32, DType::kMxFloat4, false, {}, many},
                                  {130, 160, DType::kMxFloat4, true, kBounded},
                                  {9, 1120, DType::kMxFloat4}}) {
    SCOPED_TRACE(testing::Message() << shape.rows << "x" << shape.columns);
    const Values whole = Product(Tested(), shape, kRows, kRows);
    ASSERT_TRUE(Near(whole, Product(Plain(), shape, kRows, kRows), 2e-5));
    for (const int chunk : {1, 9, 27}) {
      if (slow() && chunk != 27) continue;
      ASSERT_EQ(Product(Tested(1 + chunk / 2 % 3), shape, kRows, chunk), whole) << chunk;
    }
  }
}

TEST_P(BackendTest, MatMulOfInt8) {
  // Unless it keeps float32, the CPU may round these inputs to 2^-16 of the largest in their group.
  const float tolerance = precision() == Precision::kFloat32 ? 2e-5 : 2e-4;
  for (const MatrixShape shape : {MatrixShape{1, 1, DType::kInt8, false, {}, slow() ? 3 : 70, 64},
                                  {70, 301, DType::kInt8, false, {}, 1, 64},
                                  {66, 96, DType::kInt8, true, {}, 2, 64},
                                  {9, 1100, DType::kInt8, false, {}, 1, 256}}) {
    SCOPED_TRACE(testing::Message() << shape.rows << "x" << shape.columns);
    const Values whole = Product(Tested(), shape, 35, 35);
    ASSERT_TRUE(Near(whole, Product(Plain(), shape, 35, 35), tolerance));
    for (const int chunk : {1, 9, 27}) {
      if (slow() && chunk != 27) continue;
      ASSERT_EQ(Product(Tested(1 + chunk / 2 % 3), shape, 35, chunk), whole) << chunk;
    }
  }
}

TEST_P(BackendTest, Int8RoundsEachInputToItsNearestStep) {
  constexpr int kRows = 11;
  constexpr int kColumns = 128;
  const MatrixShape shape = {kColumns, kColumns, DType::kInt8, false, {}, 1, 64};
  std::vector<std::byte> identity(shape.rows * shape.row_bytes());
  for (int row = 0; row < shape.rows; ++row) {
    std::byte* codes = &identity[row * shape.row_bytes()];
    codes[row] = std::byte{1};
    for (const int group : {0, 1}) StoreValue(1, DType::kFloat32, codes + kColumns + 4 * group);
  }
  Values values = RandomValues(kRows * kColumns, 2);
  for (int i = 0; i < values.size(); ++i) values[i] = std::ldexp(values[i], i / 64 % 5 * 4);
  Device device = Tested();
  const auto weights = device.PutRows(identity, shape);
  const Tensor out = device.Poisoned(kRows, kColumns);
  device->MatMul(device.Put(values, kColumns), *weights, {}, out);
  const Values rounded = device.Read(out);
  for (int i = 0; i < values.size(); ++i) {
    const auto group = std::span(values).subspan(i / 64 * 64, 64);
    const float largest = std::max(std::ranges::max(group), -std::ranges::min(group));
    ASSERT_NEAR(rounded[i], values[i], 0.501 * largest / 127) << i;
  }
}

TEST_P(BackendTest, Int8KeepsZerosAndPassesNanOn) {
  Device device = Tested();
  const auto weights = RandomMatrix(device, {1, 2, DType::kInt8}, 1);
  const Tensor out = device.Poisoned(3, 1);
  device->MatMul(device.Put({0, 0, 1, NAN, INFINITY, 1}, 2), *weights, {}, out);
  const Values sums = device.Read(out);
  EXPECT_EQ(sums[0], 0);
  EXPECT_FALSE(std::isfinite(sums[1]) || std::isfinite(sums[2]));
}

TEST_P(BackendTest, QuantizedMatMulHasTheBitsOfItsWidenedTwin) {
  for (const DType type : {DType::kFloat8, DType::kMxFloat4}) {
    const MatrixShape shape = {40, 288, type};
    const std::vector<std::byte> codes = RandomCodes(shape, 1, /*fine_scales=*/true);
    Values widened(shape.rows * shape.columns);
    for (int row = 0; row < shape.rows; ++row) {
      WidenRow(shape, &codes[row * shape.row_bytes()], &widened[row * shape.columns]);
    }
    Device device = Tested();
    const auto packed = device.PutRows(codes, shape);
    const auto twin = device.PutMatrix(widened, {shape.rows, shape.columns});
    for (const int rows : {1, 20, 140}) {
      Values values = RandomValues(rows * shape.columns, 2);
      for (float& value : values) value /= 3;
      const auto product = [&](const Matrix& weights) {
        const Tensor out = device.Poisoned(rows, shape.rows);
        device->MatMul(device.Put(values, shape.columns), weights, {}, out);
        return device.Read(out);
      };
      EXPECT_EQ(product(*packed), product(*twin)) << rows;
    }
  }
}

TEST_P(BackendTest, EmbedWidensQuantizedRows) {
  for (const DType type : {DType::kFloat8, DType::kMxFloat4, DType::kInt8}) {
    const auto run = [&](Device device) {
      const auto table = RandomMatrix(device, {70, 96, type}, 1);
      const Tensor out = device.Poisoned(3, 96);
      device->Embed(*table, std::array{69, 0, 33}, out);
      return device.Read(out);
    };
    EXPECT_EQ(run(Tested()), run(Plain()));
  }
}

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
  device->experts().Route(routing, device.Put(logits, routing.experts),
                          bias.empty() ? Tensor() : device.Put(bias, routing.experts),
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
  const auto gate_up = RandomMatrix(device, gate_up_shape, 1);
  const auto down = RandomMatrix(device, down_shape, 2);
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
    const Tensor scratch = device.Poisoned(count, ExpertOps::ScratchColumns(chosen, down_shape));
    device->experts().Mix(in.Rows(first, count),
                          {experts.Rows(first, count), weights.Rows(first, count)}, *gate_up, *down,
                          scratch, out.Rows(first, count));
    device.Read(scratch);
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
