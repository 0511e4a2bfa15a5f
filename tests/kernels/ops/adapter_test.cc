// Products with adapters, against plain products of the merged weights.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <deque>

#include "kernels/ops/adapters.h"
#include "tests/kernels/harness.h"
#include "tests/kernels/random_matrix.h"

namespace tandem {
namespace {

struct UpdateSize {
  int first_row;
  int rows;
  int rank;
};

// An adapter for the second of two products.
class TestAdapter {
 public:
  TestAdapter(int columns, const std::vector<UpdateSize>& sizes, uint32_t seed) {
    for (const auto [first_row, rows, rank] : sizes) {
      const Values& a = values_.emplace_back(RandomValues(rank * columns, ++seed, 0.1));
      const Values& b = values_.emplace_back(RandomValues(rows * rank, ++seed, 0.1));
      LowRankUpdate& update = updates_[1].emplace_back(first_row, rank, 0.7F, a);
      for (int row = 0; row < rows; ++row) update.b_rows.push_back(&b[row * rank]);
    }
  }

  const AdapterUpdates& updates() const { return updates_; }

  Values MergedInto(Values weights) const {
    for (const LowRankUpdate& update : updates_[1]) {
      const int columns = update.columns();
      for (int at = 0; at < update.rows() * columns; ++at) {
        double sum = 0;
        for (int k = 0; k < update.rank; ++k) {
          sum += update.b_rows[at / columns][k] * update.a[k * columns + at % columns];
        }
        weights[update.first_row * columns + at] += update.scale * sum;
      }
    }
    return weights;
  }

 private:
  std::deque<Values> values_;
  AdapterUpdates updates_ = AdapterUpdates(2);
};

// Consecutive rows of the inputs, and their adapter or null.
struct AdaptedRows {
  int rows;
  const TestAdapter* adapter;
};

class AdaptedProduct {
 public:
  explicit AdaptedProduct(const MatrixShape& shape) : shape_(shape) {}

  // One pass over `ranges`, which start at that row of the inputs.
  Values Run(Device device, std::span<const AdaptedRows> ranges, int first_row = 0) const {
    static constexpr std::array<int32_t, 2> kPages = {0, 1};
    std::vector<RowRange> pass;
    std::vector<std::unique_ptr<AdapterWeights>> owned;
    std::vector<const AdapterWeights*> adapters;
    int rows = 0;
    for (const auto [count, adapter] : ranges) {
      pass.push_back({std::exchange(rows, rows + count), count, 0, kPages});
      owned.push_back(adapter ? Must(device->adapters()->NewAdapter(adapter->updates())) : nullptr);
      adapters.push_back(owned.back().get());
    }
    const auto weights = device.PutMatrix(weights_, shape_);
    const Tensor in = Inputs(device, first_row, rows);
    const Tensor bias = Bias(device);
    const Tensor out = device.Poisoned(rows, shape_.outputs());
    device->BeginPass(pass);
    device->adapters()->UseAdapters(adapters);
    device->adapters()->MatMul(/*product=*/1, in, *weights, bias, out);
    device->EndPass();
    return device.Read(out);
  }

  // Backend::MatMul of the range, with any adapter merged into float32 weights.
  Values RunMerged(Device device, const AdaptedRows& range, int first_row) const {
    MatrixShape shape = shape_;
    if (range.adapter != nullptr) shape.type = DType::kFloat32;
    const auto weights =
        device.PutMatrix(range.adapter ? range.adapter->MergedInto(weights_) : weights_, shape);
    const Tensor in = Inputs(device, first_row, range.rows);
    return MultiplyInChunks(device, in, *weights, Bias(device), range.rows);
  }

 private:
  Tensor Inputs(Device& device, int first_row, int rows) const {
    Values values = RandomValues((first_row + rows) * shape_.columns, 2);
    values.erase(values.begin(), values.begin() + first_row * shape_.columns);
    return device.Put(values, shape_.columns);
  }
  Tensor Bias(Device& device) const {
    return device.Put(RandomValues(shape_.rows, 3), shape_.rows);
  }

  MatrixShape shape_;
  Values weights_ = RandomValues(shape_.rows * shape_.columns, 1, 1 / std::sqrt(shape_.columns));
};

TEST_P(BackendTest, AdaptedMatMul) {
  for (const MatrixShape shape :
       {MatrixShape{70, 33, DType::kBFloat16}, {150, 301, DType::kBFloat16, true, kGelu}}) {
    SCOPED_TRACE(testing::Message() << shape.rows << "x" << shape.columns);
    const int half = shape.rows / 2;
    const TestAdapter whole(shape.columns, {{0, shape.rows, 1}}, 10);
    const TestAdapter with_gaps(shape.columns, {{3, 9, 5}, {half, 17, 18}, {half + 17, 4, 2}}, 20);
    const TestAdapter second_half(shape.columns, {{half, half, 8}}, 30);
    const TestAdapter elsewhere(shape.columns, {}, 40);
    const std::vector<AdaptedRows> ranges = {{1, &whole},     {9, nullptr},      {11, &with_gaps},
                                             {1, &elsewhere}, {2, &second_half}, {1, nullptr}};
    const AdaptedProduct product(shape);
    const Values mixed = product.Run(Tested(), ranges);
    EXPECT_EQ(product.Run(Tested(4), ranges), mixed);

    int first_row = 0;
    for (const AdaptedRows& range : ranges) {
      SCOPED_TRACE(testing::Message() << "from row " << first_row);
      const auto start = mixed.begin() + first_row * shape.outputs();
      const Values own(start, start + range.rows * shape.outputs());
      EXPECT_TRUE(Near(own, product.RunMerged(Plain(), range, first_row), 2e-5));
      if (range.adapter == nullptr || range.adapter == &elsewhere) {
        EXPECT_EQ(own, product.RunMerged(Tested(), {range.rows, nullptr}, first_row));
      }
      first_row += range.rows;
      const AdaptedRows last_row = {1, range.adapter};
      EXPECT_EQ(product.Run(Tested(1), {&last_row, 1}, first_row - 1),
                Values(own.end() - shape.outputs(), own.end()));
    }
  }
}

}  // namespace
}  // namespace tandem
