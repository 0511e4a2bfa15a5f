// Products of int8 weights and inputs rounded to integers. Highway includes this for each target.
#if defined(TANDEM_KERNELS_CPU_MATMUL_INTEGER_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TANDEM_KERNELS_CPU_MATMUL_INTEGER_INL_H_
#undef TANDEM_KERNELS_CPU_MATMUL_INTEGER_INL_H_
#else
#define TANDEM_KERNELS_CPU_MATMUL_INTEGER_INL_H_
#endif

#include <algorithm>
#include <cstring>
#include <limits>
#include <type_traits>

#include "kernels/cpu/vector/matmul_tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::cpu::HWY_NAMESPACE {

using Integers = hn::RebindToSigned<Floats>;
inline constexpr Integers kIntegers;
inline constexpr float kSmallestRange = 1e-30F;  // Keeps the inverse of a scale finite.

// Each row's share of each group of columns has a scale of its own, and the group's sum is exact.
// Inputs are rounded to 8 bits, and held in 16 unless one instruction multiplies four columns.
struct RoundedInputs : Int8Format {
  static constexpr bool kFourAtOnce = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL;
  using Input = std::conditional_t<kFourAtOnce, int8_t, int16_t>;
  using Sum = hn::Vec<Integers>;

  // A tile's inputs are followed by [groups, kTileRows] of these.
  struct Group {
    float scale;
    int32_t start;  // Of each sum. It cancels the weights' offset.
  };

  // Adds the products of each lane's four unsigned weights and four signed inputs.
  static HWY_INLINE void AddQuads(hn::Vec<Words> weights, hn::Vec<Words> inputs, Sum& sum) {
    sum = hn::SumOfMulQuadAccumulate(kIntegers,
                                     hn::BitCast(hn::Repartition<uint8_t, Floats>(), weights),
                                     hn::BitCast(hn::Repartition<int8_t, Floats>(), inputs), sum);
  }

  static HWY_INLINE hn::Vec<Words> SplatWord(const void* from) {
    uint32_t word = 0;
    std::memcpy(&word, from, sizeof(word));
    return hn::Set(kWords, word);
  }

  template <int kRows>
  static HWY_INLINE void Step(const int8_t* in, const std::byte* step, Sum (&sums)[kRows][2]) {
    const auto first = Quads(step, 0);
    const auto second = Quads(step, 1);
    TANDEM_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const auto x = SplatWord(in + row * kMatrixBlock);
      AddQuads(first, x, sums[row][0]);
      AddQuads(second, x, sums[row][1]);
    }
  }

  // The even columns and then the odd ones, which is how Pack orders 16-bit inputs.
  template <int kRows>
  static HWY_INLINE void Step(const int16_t* in, const std::byte* step, Sum (&sums)[kRows][2]) {
    const hn::Repartition<int16_t, Floats> pairs;
    const hn::RebindToUnsigned<decltype(pairs)> halves;
    TANDEM_UNROLL
    for (int odd = 0; odd < 2; ++odd) {
      const auto weights = [&](int vector) HWY_ATTR {
        const auto both = hn::BitCast(halves, Quads(step, vector));
        return hn::BitCast(pairs, hn::ShiftRight<8>(odd == 1 ? both : hn::ShiftLeft<8>(both)));
      };
      const auto first = weights(0);
      const auto second = weights(1);
      TANDEM_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const auto x = hn::BitCast(pairs, SplatWord(in + row * kMatrixBlock + 2 * odd));
        sums[row][0] = hn::Add(sums[row][0], hn::WidenMulPairwiseAdd(kIntegers, x, first));
        sums[row][1] = hn::Add(sums[row][1], hn::WidenMulPairwiseAdd(kIntegers, x, second));
      }
    }
  }

  static HWY_INLINE void Pack(Sum values, Input* to) {
    const hn::Rebind<Input, Floats> narrow;
    if (!kFourAtOnce) values = hn::Per4LaneBlockShuffle<3, 1, 2, 0>(values);
    hn::StoreU(hn::DemoteTo(narrow, values), narrow, to);
  }
};

inline size_t TileInputs(RoundedInputs /*kind*/, const PackedMatrix& weights) {
  const size_t group_inputs = sizeof(RoundedInputs::Group) / sizeof(RoundedInputs::Input);
  return kTileRows *
         (weights.padded_columns() +
          hwy::RoundUpTo(group_inputs * weights.shape().scales_per_row(), kMatrixBlock));
}

inline void PackTile(RoundedInputs /*kind*/, const MatMulArgs& args, const Tile& tile,
                     RoundedInputs::Input* to) {
  constexpr float kLargest = std::numeric_limits<int8_t>::max();
  const int padded = args.weights.padded_columns();
  const int width = args.weights.shape().scale_columns;
  auto* groups = reinterpret_cast<RoundedInputs::Group*>(to + kTileRows * padded);
  for (const int row : tile.rows) {
    const float* from = args.in.row(row / args.groups.fan_out);
    RoundedInputs::Group* group = groups++;
    for (int first = 0; first < padded; first += width, group += kTileRows) {
      const int end = std::min(first + width, padded);
      Vector largest = Splat(kSmallestRange);
      bool finite = true;
      for (int column = first; column < end; column += kLanes) {
        const Vector x = LoadUpTo(from + column, args.in.columns - column);
        largest = hn::Max(largest, hn::Abs(x));
        finite &= hn::AllTrue(kFloats, hn::IsFinite(x));
      }
      const float scale = hn::ReduceMax(kFloats, largest) / kLargest;
      const Vector inverse = Splat(1 / scale);
      RoundedInputs::Sum total = hn::Zero(kIntegers);
      for (int column = first; column < end; column += kLanes) {
        const auto x = finite ? hn::NearestInt(hn::Mul(
                                    LoadUpTo(from + column, args.in.columns - column), inverse))
                              : hn::Zero(kIntegers);
        total = hn::Add(total, x);
        RoundedInputs::Pack(
            x, to + column / kMatrixBlock * kTileRows * kMatrixBlock + column % kMatrixBlock);
      }
      *group = {finite ? scale : NAN, -kInt8Offset * hn::ReduceSum(kIntegers, total)};
    }
    to += kMatrixBlock;
  }
}

template <int kRows, int kPanels>
#if HWY_COMPILER_GCC_ACTUAL
// That pass keeps a second copy of every sum, and the loop then runs out of registers.
[[gnu::optimize("no-tree-pre")]]
#endif
HWY_NOINLINE void MultiplyTile(RoundedInputs /*kind*/, const MatMulArgs& args,
                               const RoundedInputs::Input* in, const Tile& tile, int first_panel,
                               Lookahead lookahead) {
  using Arithmetic = RoundedInputs;
  HWY_ALIGN float totals[kPanels][kRows * 2 * kLanes];
  TANDEM_UNROLL
  for (int i = 0; i < kPanels * kRows * 2; ++i) {
    hn::Store(hn::Zero(kFloats), kFloats, totals[i / (2 * kRows)] + i % (2 * kRows) * kLanes);
  }
  const auto* groups =
      reinterpret_cast<const Arithmetic::Group*>(in + kTileRows * args.weights.padded_columns());
  const int blocks_per_scale = args.weights.shape().scale_columns / kMatrixBlock;
  const size_t panel_bytes = args.weights.panel_bytes();
  const std::byte* step = args.weights.panel(tile.matrix, first_panel);
  const std::byte* ahead = step + lookahead.distance;
  const size_t stride = hwy::DivCeil(Arithmetic::kStepBytes, lookahead.slowness);
  const size_t scale_stride = hwy::DivCeil(Arithmetic::kScaleBytes, lookahead.slowness);
  for (const std::byte* end = step + panel_bytes; step < end; groups += kTileRows) {
    const std::byte* scales = step;
    step += Arithmetic::kScaleBytes;
    Arithmetic::Sum sums[kPanels][kRows][2];
    TANDEM_UNROLL
    for (int i = 0; i < kPanels * kRows; ++i) {
      if (i % kRows == 0)
        Prefetch<kRows, Arithmetic::kScaleBytes>(ahead + i / kRows * panel_bytes, lookahead);
      sums[i / kRows][i % kRows][0] = sums[i / kRows][i % kRows][1] =
          hn::Set(kIntegers, groups[i % kRows].start);
    }
    ahead += scale_stride;
    for (int block = 0; block < blocks_per_scale && step < end;
         ++block, in += kTileRows * kMatrixBlock) {
#pragma GCC unroll 1
      for (int column = 0; column < kMatrixBlock; column += Arithmetic::kStepColumns) {
        TANDEM_UNROLL
        for (int panel = 0; panel < kPanels; ++panel) {
          Prefetch<kRows, Arithmetic::kStepBytes>(ahead + panel * panel_bytes, lookahead);
          Arithmetic::Step(in + column, step + panel * panel_bytes, sums[panel]);
        }
        step += Arithmetic::kStepBytes;
        ahead += stride;
      }
    }
    TANDEM_UNROLL
    for (int i = 0; i < kPanels * kRows * 2; ++i) {
      const int panel = i / (2 * kRows);
      const Vector scale = hn::Mul(Arithmetic::Scale(scales + panel * panel_bytes, i % 2),
                                   Splat(groups[i / 2 % kRows].scale));
      float* total = totals[panel] + i % (2 * kRows) * kLanes;
      hn::Store(hn::MulAdd(hn::ConvertTo(kFloats, sums[panel][i / 2 % kRows][i % 2]), scale,
                           Widen(total)),
                kFloats, total);
    }
  }
  for (int panel = 0; panel < kPanels; ++panel) {
    StoreTile(args, tile, first_panel + panel, totals[panel]);
  }
}

}  // namespace tandem::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
