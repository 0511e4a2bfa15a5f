// Matrix products of every type of weight, against their plain twins.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "tests/kernels/harness.h"
#include "tests/kernels/random_matrix.h"

namespace tandem {
namespace {

Values Product(Device device, const MatrixShape& shape, int rows, int chunk, bool bias) {
  const auto weights = RandomMatrix(device, shape, 1);
  const Tensor in = device.Put(RandomValues(rows * shape.columns, 2), shape.columns);
  const Tensor biases = bias ? device.Put(RandomValues(shape.rows, 3), shape.rows) : Tensor();
  return MultiplyInChunks(device, in, *weights, biases, chunk);
}

TEST_P(BackendTest, MatMul) {
  for (const DType type : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
    for (const MatrixShape shape : {MatrixShape{1, 1, type},
                                    {47, 33, type},
                                    {64, 64, type},
                                    {2, 7, type, true},
                                    {150, 95, type, true},
                                    {34, slow() ? 1100 : 2500, type}}) {
      SCOPED_TRACE(testing::Message() << shape.rows << "x" << shape.columns);
      const bool bias = shape.rows != 64;
      const int rows = shape.rows == 47 ? 141 : (slow() ? 37 : 77);
      const Values whole = Product(Tested(), shape, rows, rows, bias);
      ASSERT_TRUE(Near(whole, Product(Plain(), shape, rows, rows, bias), 2e-5));
      for (const int chunk : {1, 2, 7, 12, 19}) {
        if (slow() && (type != DType::kBFloat16 || chunk < 7) && shape.rows > 2) continue;
        ASSERT_EQ(Product(Tested(1 + chunk % 2), shape, rows, chunk, bias), whole) << chunk;
      }
    }
  }
}

// Values with all their bits, which float32 precision must keep whatever the row count.
TEST_P(BackendTest, MatMulOfUnroundedValues) {
  const auto run = [](Device device, int chunk) {
    const auto thirds = [](Values values) {
      for (float& value : values) value /= 3;
      return values;
    };
    const auto weights = device.PutMatrix(thirds(RandomValues(40 * 300, 1, 0.5)), {40, 300});
    const Tensor in = device.Put(thirds(RandomValues(36 * 300, 2)), 300);
    return MultiplyInChunks(device, in, *weights, {}, chunk);
  };
  const Values whole = run(Tested(), 36);
  EXPECT_TRUE(Near(whole, run(Plain(), 36), precision() == Precision::kFloat32 ? 3e-5 : 1e-2));
  for (const int chunk : {6, 12, 18}) EXPECT_EQ(run(Tested(), chunk), whole) << chunk;
}

// Multiples of 1/64, with 127/64 in every group of 16, which rounding to 8 bits leaves as they are.
Values ByteSizedValues(int rows, int columns) {
  Values values = RandomValues(rows * columns, 2, 2);
  for (int i = 0; i < values.size(); ++i) {
    const float steps = std::clamp(std::round(values[i] * 64), -127.0F, 127.0F);
    values[i] = (i % columns % 16 == 0 ? std::copysign(127.0F, steps) : steps) / 64;
  }
  return values;
}

Values StackedProduct(Device device, const MatrixShape& shape, int rows, int chunk) {
  const auto weights = RandomMatrix(device, shape, 1);
  const int columns = shape.count * shape.columns;
  const Tensor in =
      device.Put(HasIntegerLevels(shape.type) ? ByteSizedValues(rows * shape.count, shape.columns)
                                              : RandomValues(rows * columns, 2, 2),
                 columns);
  return MultiplyInChunks(device, in, *weights, {}, chunk);
}

TEST_P(BackendTest, MatMulOfStacksActivationsAndQuantizedTypes) {
  constexpr Activation kClamped = {.limit = 1};
  constexpr Activation kBounded = {.gate_bound = 1.5, .value_bound = 4};
  constexpr int kRows = 35;
  const int many = slow() ? 3 : 70;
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
    const Values whole = StackedProduct(Tested(), shape, kRows, kRows);
    ASSERT_TRUE(Near(whole, StackedProduct(Plain(), shape, kRows, kRows), 2e-5));
    for (const int chunk : {1, 9, 27}) {
      if (slow() && chunk != 27) continue;
      ASSERT_EQ(StackedProduct(Tested(1 + chunk / 2 % 3), shape, kRows, chunk), whole) << chunk;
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
    const Values whole = StackedProduct(Tested(), shape, 35, 35);
    ASSERT_TRUE(Near(whole, StackedProduct(Plain(), shape, 35, 35), tolerance));
    for (const int chunk : {1, 9, 27}) {
      if (slow() && chunk != 27) continue;
      ASSERT_EQ(StackedProduct(Tested(1 + chunk / 2 % 3), shape, 35, chunk), whole) << chunk;
    }
  }
}

// Every type with integer levels, with each size of group and type of scale that a reader gives it.
std::vector<MatrixShape> IntegerShapes(int rows, int columns) {
  using enum DType;
  std::vector<MatrixShape> shapes;
  const auto add = [&](DType type, int group, ScaleType scale = ScaleType::kFloat16) {
    shapes.push_back({rows, columns, type, false, {}, 1, group, scale});
  };
  for (auto type = kInt8; type <= kNvFloat4; type = DType{static_cast<int>(type) + 1}) {
    add(type, TraitsOf(type).least_group);
  }
  add(kInt8, 256, ScaleType::kBFloat16);
  add(kInt4, 128, ScaleType::kBFloat16);
  add(kInt4Zero, 64, ScaleType::kFloat32);
  return shapes;
}

TEST_P(BackendTest, MatMulOfIntegerLevels) {
  int turn = 0;
  for (MatrixShape shape : IntegerShapes(slow() ? 34 : 150, 256 + 80)) {
    SCOPED_TRACE(testing::Message() << NameOf(shape.type) << "/" << shape.scale_columns);
    shape.gated = ++turn % 2 == 0;
    shape.count = !slow() && turn % 3 == 0 ? 2 : 1;
    const int rows = slow() ? 18 : 161;
    const Values whole = StackedProduct(Tested(), shape, rows, rows);
    ASSERT_TRUE(Near(whole, StackedProduct(Plain(), shape, rows, rows), 2e-5));
    for (const int chunk : {1, 2, 9, 27}) {
      if (slow() && chunk != 9) continue;
      ASSERT_EQ(StackedProduct(Tested(1 + chunk / 2 % 3), shape, rows, chunk), whole) << chunk;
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
  std::vector<MatrixShape> shapes = {{40, 288, DType::kFloat8}, {40, 288, DType::kMxFloat4}};
  for (const MatrixShape& shape : IntegerShapes(40, 288)) {
    // The widest of the GPU's kernels is slow to emulate, so it gets one type of each plane.
    const bool telling = shape.type == DType::kInt5K || shape.type == DType::kInt6K;
    if (slow() ? telling : precision() == Precision::kFloat32) shapes.push_back(shape);
  }
  for (const MatrixShape& shape : shapes) {
    SCOPED_TRACE(NameOf(shape.type));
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
        return MultiplyInChunks(device, device.Put(values, shape.columns), weights, {}, rows);
      };
      EXPECT_EQ(product(*packed), product(*twin)) << rows;
    }
  }
}

TEST_P(BackendTest, EmbedWidensQuantizedRows) {
  std::vector<MatrixShape> shapes = IntegerShapes(70, 288);
  shapes.push_back({70, 96, DType::kFloat8});
  shapes.push_back({70, 96, DType::kMxFloat4});
  for (const MatrixShape& shape : shapes) {
    SCOPED_TRACE(NameOf(shape.type));
    const auto run = [&](Device device) {
      const auto table = device.PutRows(RandomCodes(shape, 1, /*fine_scales=*/true), shape);
      const Tensor out = device.Poisoned(3, shape.columns);
      device->Embed(*table, std::array{69, 0, 33}, {}, out);
      return device.Read(out);
    };
    EXPECT_EQ(run(Tested()), run(Plain()));
  }
}

}  // namespace
}  // namespace tandem
