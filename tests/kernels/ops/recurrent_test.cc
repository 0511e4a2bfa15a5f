#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "kernels/ops/delta_attention.h"
#include "tests/kernels/harness.h"

namespace tandem {
namespace {

struct DeltaCase {
  DeltaShape shape;
  float lower_bound = 0;
  bool silu_gate = false;
};

// Feeds three sequences through one layer, whose slots start as NaNs.
class DeltaRun {
 public:
  static constexpr int kSequences = 3;

  DeltaRun(Device device, const DeltaCase& test, int length)
      : device_(std::move(device)),
        length_(length),
        width_(kPad + test.shape.channels() + test.shape.decay_columns() + test.shape.value_heads +
               test.shape.value_columns()),
        inputs_(RandomValues(kSequences * length * width_, 1, 2)),
        outputs_(kSequences * length * test.shape.value_columns(), NAN),
        pages_(length / kPageTokens + 1) {
    const DeltaShape& shape = test.shape;
    const auto weights = [&](int rows, int columns, int seed) {
      return device_.Put(RandomValues(rows * columns, seed), columns);
    };
    // Decays from almost none to total.
    Values biases = RandomValues(shape.decay_columns(), 3, 4);
    if (biases.size() > 2) biases.back() = 90;
    Values rates = RandomValues(shape.value_heads, 4);
    for (float& rate : rates) rate = std::abs(rate) + 0.1F;
    const size_t stride = device_->recurrent().DeltaStateBytes(shape) + kGap;
    slots_ = device_.Poisoned(kSequences, stride / sizeof(float));
    args_ = {.shape = shape,
             .convolution = weights(shape.taps, shape.channels(), 2),
             .decay_bias = device_.Put(biases, shape.decay_columns()),
             .decay_rate = device_.Put(rates, shape.value_heads),
             .norm = weights(1, shape.value_dim, 5),
             .epsilon = 0.01,
             .lower_bound = test.lower_bound,
             .silu_gate = test.silu_gate,
             .state = {reinterpret_cast<std::byte*>(slots_.data), stride}};
  }

  // Sequence s takes `chunk` + s rows a pass. With `hold`, some of them are held back, and then
  // either replayed or computed again.
  Values InChunks(int chunk, bool hold) {
    std::array<int, kSequences> done = {};
    for (int pass = 0; std::ranges::min(done) < length_; ++pass) {
      std::vector<RowRange> ranges;
      std::vector<RowRange> replays;
      for (int s = 0; s < kSequences; ++s) {
        const int rows = std::min(chunk + s, length_ - done[s]);
        if (rows == 0) continue;
        const int held = hold ? (pass + s) % (rows + 1) : 0;
        const int kept = pass % 2 * ((held + 1) / 2);
        ranges.push_back({0, rows, done[s], pages_, kSequences - 1 - s, held});
        done[s] += rows - held;
        if (kept > 0) replays.push_back({0, kept, done[s], pages_, kSequences - 1 - s});
        done[s] += kept;
      }
      Pass(ranges, /*outputs=*/true);
      if (!replays.empty()) Pass(replays, /*outputs=*/false);
    }
    const Values slots = device_.Read(slots_);
    for (int s = 1; s <= kSequences; ++s) {
      EXPECT_TRUE(std::isnan(slots[s * slots_.columns - kGap / sizeof(float)]));
    }
    return outputs_;
  }

 private:
  static constexpr int kPad = 3;   // Columns before the first that is read.
  static constexpr int kGap = 64;  // Bytes between slots.

  int FirstRowOf(const RowRange& range) const {
    return range.slot * length_ + range.first_position;
  }

  void Pass(std::vector<RowRange> ranges, bool outputs) {
    const DeltaShape& shape = args_.shape;
    Values rows;
    for (RowRange& range : ranges) {
      range.first_row = rows.size() / width_;
      const float* first = &inputs_[FirstRowOf(range) * width_];
      rows.insert(rows.end(), first, first + range.rows * width_);
    }
    const Tensor in = device_.Put(rows, width_);
    args_.qkv = {in, kPad};
    args_.decay = {in, args_.qkv.first + shape.channels()};
    args_.strength = {in, args_.decay.first + shape.decay_columns()};
    args_.gate = {in, args_.strength.first + shape.value_heads};
    args_.scratch = device_.Poisoned(in.rows, shape.scratch_columns());
    args_.out = outputs ? device_.Poisoned(in.rows, shape.value_columns()) : Tensor();
    device_->BeginPass(ranges);
    device_->recurrent().DeltaAttend(args_);
    device_->EndPass();
    device_.Read(args_.scratch);
    if (!outputs) return;
    const Values out = device_.Read(args_.out);
    const int columns = shape.value_columns();
    for (const RowRange& range : ranges) {
      std::copy_n(&out[range.first_row * columns], range.rows * columns,
                  &outputs_[FirstRowOf(range) * columns]);
    }
  }

  Device device_;
  int length_;
  int width_;
  Values inputs_;   // [sequences * length, width]
  Values outputs_;  // [sequences * length, value_columns]
  std::vector<int32_t> pages_;
  Tensor slots_;
  DeltaArgs args_;
};

TEST_P(BackendTest, DeltaAttend) {
  for (const DeltaCase& test : {DeltaCase{{1, 1, 1, 1, 2, true}},
                                {{3, 3, 20, 20, 4, true}, -5},
                                {{2, 6, 9, 83, kMaxConvolutionTaps, false}, 0, true},
                                {{1, 1, 128, 128, 4, true}}}) {
    SCOPED_TRACE(test.shape.key_dim);
    const int length = slow() && test.shape.value_dim > 20 ? 11 : 37;
    const Values whole = DeltaRun(Tested(), test, length).InChunks(length, false);
    ASSERT_TRUE(Near(whole, DeltaRun(Plain(), test, length).InChunks(5, true), 5e-5));
    ASSERT_EQ(DeltaRun(Tested(1), test, length).InChunks(4, true), whole);
    if (slow() && test.shape.value_dim > 1) continue;
    ASSERT_EQ(DeltaRun(Tested(2), test, length).InChunks(1, false), whole);
    ASSERT_EQ(DeltaRun(Tested(2), test, length).InChunks(18, true), whole);
  }
}

TEST_P(BackendTest, MixDepthsAndClear) {
  for (const auto [depths, width] : {std::pair(1, 1), {3, 37}, {9, 300}, {kMaxDepths, 16}}) {
    const auto run = [&](Device device, int rows) {
      Values values;
      for (int depth = 0; depth < depths; ++depth) {
        const Values part = RandomValues(rows * width, depth, 1 + depth % 3);
        values.insert(values.end(), part.begin(), part.end());
      }
      const Tensor stack = device.Put(values, width);
      const Tensor out = device.Poisoned(rows, width);
      if (depths > 1) device->recurrent().Clear(stack.Rows(rows, rows));
      device->recurrent().MixDepths(stack, device.Put(RandomValues(width, 99, 0.2), width), 1e-5,
                                    out);
      return device.Read(out);
    };
    const Values whole = run(Tested(), 9);
    EXPECT_TRUE(Near(whole, run(Plain(), 9), 1e-5)) << width;
    EXPECT_EQ(run(Tested(1), 1), Values(whole.begin(), whole.begin() + width)) << width;
  }
}

}  // namespace
}  // namespace tandem
