// What a backend may do between operations to save time: hold a product's inputs rounded, and start
// several operations at once. Neither may change a bit.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "kernels/formats/float8.h"
#include "kernels/ops/heads.h"
#include "tests/kernels/harness.h"
#include "tests/kernels/plain/context.h"
#include "tests/kernels/random_matrix.h"

namespace tandem {
namespace {

// A norm, a gated product, a stack, a join and a last product, each feeding the next.
Values FeedForward(Device device, int rows, int stack_columns, bool as_operands) {
  constexpr int kHidden = 40;
  const int width = 2 * stack_columns;
  const auto between = [&](int columns) {
    const Tensor memory = device.Poisoned(rows, columns);
    return as_operands ? device->AsOperand(memory) : memory;
  };
  const auto gated = RandomMatrix(device, {2 * width, kHidden, DType::kBFloat16, true}, 1);
  const auto stack = RandomMatrix(device, {8, stack_columns, DType::kFloat8, false, {}, 2}, 2);
  const auto last = RandomMatrix(device, {5, 16, DType::kBFloat16}, 3);
  const Tensor normed = between(kHidden);
  const Tensor activated = between(width);
  const Tensor share = device.Poisoned(rows, 16);
  const Tensor joined = between(16);
  const Tensor out = device.Poisoned(rows, 5);
  device->RmsNorm(device.Put(RandomValues(rows * kHidden, 4), kHidden),
                  device.Put(RandomValues(kHidden, 5), kHidden), 0.01, normed);
  device->MatMul(normed, *gated, {}, activated);
  device->MatMul(activated, *stack, {}, share);
  device->JoinParts({share.data, 1, rows * 16}, joined);
  device->MatMul(joined, *last, {}, out);
  return device.Read(out);
}

TEST_P(BackendTest, OperandsChangeNoBit) {
  for (const int rows : {3, 20, 70}) {
    // Runs of 12 columns cannot be read where they lie.
    for (const int stack_columns : {12, 24}) {
      const Values expected = FeedForward(Tested(), rows, stack_columns, /*as_operands=*/false);
      EXPECT_TRUE(Near(expected, FeedForward(Plain(), rows, stack_columns, false), 0.1));
      EXPECT_EQ(FeedForward(Tested(), rows, stack_columns, /*as_operands=*/true), expected) << rows;
    }
  }
}

// Two products of the same rows, and steps that each read what the one before has written.
Values ProductsAndSteps(Device device, int chunk) {
  constexpr int kRows = 18;
  constexpr int kColumns = 320;
  const auto first = RandomMatrix(device, {kColumns, 32, DType::kBFloat16}, 1);
  const auto second = RandomMatrix(device, {kColumns, 32, DType::kFloat8}, 2);
  const Tensor values = device.Put(RandomValues(kRows * 32, 3), 32);
  const Tensor weight = device.Put(RandomValues(kColumns, 4), kColumns);
  const Tensor in = device->AsOperand(device.Poisoned(kRows, 32));
  const std::array tensors = {device.Poisoned(kRows, kColumns), device.Poisoned(kRows, kColumns),
                              device.Poisoned(kRows, kColumns), device.Poisoned(kRows, kColumns)};
  device->JoinParts({values.data, 1, kRows * 32}, in);
  for (int row = 0; row < kRows; row += chunk) {
    const auto own = [&](int index) { return tensors[index].Rows(row, chunk); };
    device->MatMul(in.Rows(row, chunk), *first, {}, own(0));
    device->MatMul(in.Rows(row, chunk), *second, {}, own(1));
    device->AddAndNorm(own(0), own(1), weight, 0.01, own(2));
    device->heads().Normalize(Heads::Of(own(2), 2), {}, {}, 0.01, Heads::Of(own(3), 2));
    device->Add(own(1), own(3));
  }
  return device.Read(tensors[3]);
}

TEST_P(BackendTest, StepsAfterAProduct) {
  const Values fused = ProductsAndSteps(Tested(), 3);
  ASSERT_TRUE(Near(fused, ProductsAndSteps(Plain(), 18), 2e-5));
  for (const int chunk : {1, 9, 18}) EXPECT_EQ(ProductsAndSteps(Tested(), chunk), fused) << chunk;
}

TEST(Float8, EveryBFloat16AndItsNeighboursRoundToTheNearestCode) {
  for (uint32_t bits = MagnitudeOf(0x1p-12F); bits <= MagnitudeOf(512); bits += 1 << 16) {
    for (const uint32_t near : {bits - 1, bits, bits + 1, bits | 1U << 31}) {
      const auto value = std::bit_cast<float>(near);
      ASSERT_EQ(std::byte{ToFloat8(value)}, plain::NearestFloat8(value)) << value;
    }
  }
}

TEST(Float8, AScaleIsTheLeastPowerOfTwoThatFits) {
  EXPECT_EQ(Float8Scale(MagnitudeOf(448)), 1);
  EXPECT_EQ(Float8Scale(MagnitudeOf(-448.001F)), 2);
  EXPECT_EQ(Float8Scale(MagnitudeOf(1)), 0x1p-8F);
  EXPECT_TRUE(std::isnormal(1 / Float8Scale(0)));
  EXPECT_TRUE(std::isnan(Float8Scale(MagnitudeOf(INFINITY))));
}

}  // namespace
}  // namespace tandem
