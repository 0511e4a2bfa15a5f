// The sizes of real models, at which a card's own choice of kernels, its limits and 64-bit offsets
// matter. The emulator takes the same paths on fewer values.

#include <gtest/gtest.h>

#include <array>

#include "tests/kernels/harness.h"
#include "tests/kernels/long_and_short.h"
#include "tests/kernels/qkv_columns.h"
#include "tests/kernels/random_matrix.h"

namespace tandem {
namespace {

constexpr int kTheCardAsItIs = 2;  // A variant of the subject.
constexpr size_t kFourGib = size_t{4} << 30;

TEST_P(BackendTest, ARealSizeProductHasTheBitsOfItsRowsOneByOne) {
  const int rows = slow() ? 66 : 512;
  const int outputs = slow() ? 32 : 4096;
  const int columns = slow() ? 64 : 4096;
  constexpr int kPlainRows = 3;
  const Values values = RandomValues(rows * columns, 2);
  for (const MatrixShape shape : {MatrixShape{outputs, columns, DType::kFloat32},
                                  {outputs, columns, DType::kFloat16},
                                  {outputs, columns, DType::kBFloat16},
                                  {outputs, columns, DType::kFloat8, false, {}, 1, 128},
                                  {outputs, columns, DType::kMxFloat4},
                                  {outputs, columns, DType::kInt8, false, {}, 1, 64}}) {
    SCOPED_TRACE(static_cast<int>(shape.type));
    Device device = Tested(slow() ? 1 : kTheCardAsItIs);
    const auto weights = RandomMatrix(device, shape, 1);
    const Tensor in = device.Put(values, columns);
    const Values whole = MultiplyInChunks(device, in, *weights, {}, rows);
    for (const int chunk : {1, 65}) {
      ASSERT_TRUE(MultiplyInChunks(device, in, *weights, {}, chunk) == whole) << chunk;
    }
    Device plain = Plain();
    const Tensor last = plain.Put({values.end() - kPlainRows * columns, values.end()}, columns);
    EXPECT_TRUE(Near({whole.end() - kPlainRows * outputs, whole.end()},
                     MultiplyInChunks(plain, last, *RandomMatrix(plain, shape, 1), {}, kPlainRows),
                     2e-5));
  }
}

TEST_P(BackendTest, DecodeBesideALongSequenceHasTheSameBitsSplitOrNot) {
  // Qwen3-8B's heads. The emulator's partials outgrow a small workspace by wide heads instead.
  const AttentionShape shape = slow() ? AttentionShape{16, 1, 256} : AttentionShape{32, 8, 128};
  const auto run = [&](int variant) {
    Device device = Tested(variant);
    return DecodeBesideALongSequence(device, shape, slow() ? 17 : 64, slow() ? 300 : 17000);
  };
  const Values unsplit = run(1);
  EXPECT_TRUE(Near(unsplit, unsplit, 0)) << "they are not finite";
  EXPECT_TRUE(run(kTheCardAsItIs) == unsplit);
  EXPECT_TRUE(run(3) == unsplit);
}

TEST_P(BackendTest, PagesPast4Gib) {
  constexpr AttentionShape kShape = {4, 2, 64};
  constexpr int kRows = 20;
  constexpr size_t kPageStride = 1 << 20;
  constexpr int32_t kFarPage = kFourGib / kPageStride;
  Device device = Tested();
  const auto cache = Must(device->Allocate(kFourGib + 2 * kPageStride));
  const auto run = [&](std::array<int32_t, 2> pages, uint32_t seed, bool store) {
    const int columns = QkvColumns(kShape);
    const Tensor qkv = device.Put(RandomValues(kRows * columns, seed), columns);
    const Tensor rotation = device.Put(RandomValues(kRows * 64, 4, 0.6), 64);
    const Tensor out = device.Poisoned(kRows, kShape.heads * kShape.head_dim);
    const std::array ranges = {RowRange{0, kRows, 0, pages}};
    device->BeginPass(ranges);
    if (store) device->RotateAndStore(kShape, {}, rotation, qkv, {cache->data(), kPageStride});
    device->Attend(kShape, qkv, {cache->data(), kPageStride}, {}, out);
    device->EndPass();
    return device.Read(out);
  };
  const Values far = run({kFarPage, kFarPage + 1}, 1, /*store=*/true);
  // An offset cut to 32 bits would have written to the first pages.
  EXPECT_EQ(run({0, 1}, 1, /*store=*/false), Values(far.size(), 0));
  EXPECT_EQ(run({0, 1}, 1, /*store=*/true), far);
}

TEST_P(BackendTest, RowsOfATensorPast4Gib) {
  constexpr int kColumns = 1024;
  constexpr int kFarRow = kFourGib / (kColumns * sizeof(float));
  Device device = Tested();
  const auto memory = Must(device->Allocate(kFourGib + kColumns * sizeof(float)));
  const Tensor huge = memory->View(kFarRow + 1, kColumns);
  Values expected = RandomValues(kColumns, 1);
  device->Upload(expected, huge.Rows(kFarRow, 1));
  const Tensor out = device.Poisoned(2, kColumns);
  device->GatherRows(huge, std::array{kFarRow, 0}, out);
  expected.resize(2 * kColumns, 0);
  EXPECT_EQ(device.Read(out), expected);
}

TEST_P(BackendTest, AnEmbeddingTablePast4Gib) {
  constexpr int kColumns = 4096;
  constexpr int kFarRow = kFourGib / (kColumns * sizeof(uint16_t));
  Device device = Tested();
  const auto table = Must(device->NewMatrix({kFarRow + 1, kColumns, DType::kBFloat16}));
  Values expected = RandomValues(kColumns, 1);
  std::vector<std::byte> row(kColumns * sizeof(uint16_t));
  for (int i = 0; i < kColumns; ++i) StoreValue(expected[i], DType::kBFloat16, &row[2 * i]);
  device->WriteRows(*table, kFarRow, row);
  const Tensor out = device.Poisoned(2, kColumns);
  device->Embed(*table, std::array{kFarRow, 0}, {}, out);
  expected.resize(2 * kColumns, 0);
  EXPECT_EQ(device.Read(out), expected);
}

}  // namespace
}  // namespace tandem
