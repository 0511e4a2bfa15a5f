#include "kernels/cpu/low_rank.h"

#include <algorithm>
#include <array>

#include "kernels/ops/adapters.h"

#include "kernels/cpu/vector/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::cpu::HWY_NAMESPACE {
namespace {

// Their partial sums fill half of the registers.
constexpr int kFactorRows = HWY_MIN(kLowRankTileRows, kRegisters / 2 / kLowRankSums);
// With a stream for each adapter, every weight is used once, so the speed is that of the memory.
constexpr size_t kFactorLookaheadBytes = 8192;

template <class Weight>
HWY_INLINE Vector FactorColumn(const Weight* step, int column) {
  if constexpr (std::is_same_v<Weight, float>) {
    return Widen(step + column * kLanes);
  } else {
    const auto* words = reinterpret_cast<const uint32_t*>(step) + column / 2 * kLanes;
    const auto pairs = hn::LoadU(kWords, words);
    return hn::BitCast(kFloats, column % 2 == 0 ? hn::ShiftLeft<16>(pairs)
                                                : hn::And(pairs, hn::Set(kWords, 0xFFFF0000)));
  }
}

// Adds the next kLowRankSums columns of a panel, times input(row, column), and moves `step` on.
template <int kRows, class Weight, class Input>
HWY_INLINE void AddFactorStep(const Weight*& step, Input input,
                              Vector (&sums)[kRows][kLowRankSums]) {
  constexpr size_t kStepBytes = sizeof(Weight) * kLowRankSums * kLanes;
  TANDEM_UNROLL
  for (size_t line = 0; line < kStepBytes; line += 64) {
    __builtin_prefetch(reinterpret_cast<const std::byte*>(step) + kFactorLookaheadBytes + line, 0,
                       2);
  }
  TANDEM_UNROLL
  for (int column = 0; column < kLowRankSums; ++column) {
    const Vector weights = FactorColumn(step, column);
    TANDEM_UNROLL
    for (int row = 0; row < kRows; ++row) {
      sums[row][column] = hn::MulAdd(Splat(input(row, column)), weights, sums[row][column]);
    }
  }
  step += kLowRankSums * kLanes;
}

// out[i] = scale * factor * in[i]
template <int kRows, class Weight>
HWY_NOINLINE void MultiplyFactor(const PackedFactor factor, float scale, const float* const* in,
                                 float* const* out) {
  const auto* step = reinterpret_cast<const Weight*>(factor.data);
  for (int feature = 0; feature < factor.rows; feature += kLanes) {
    Vector sums[kRows][kLowRankSums];
    TANDEM_UNROLL
    for (int i = 0; i < kRows * kLowRankSums; ++i) {
      sums[i / kLowRankSums][i % kLowRankSums] = hn::Zero(kFloats);
    }
    int first = 0;
    for (; first + kLowRankSums <= factor.columns; first += kLowRankSums) {
      AddFactorStep(step, [&](int row, int column) { return in[row][first + column]; }, sums);
    }
    if (first < factor.columns) {
      const auto padded = [&](int row, int column) {
        return first + column < factor.columns ? in[row][first + column] : 0;
      };
      AddFactorStep(step, padded, sums);
    }
    TANDEM_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Vector sum =
          hn::Add(hn::Add(sums[row][0], sums[row][1]), hn::Add(sums[row][2], sums[row][3]));
      StoreUpTo(hn::Mul(sum, Splat(scale)), out[row] + feature, factor.rows - feature);
    }
  }
}

template <int kRows, class Weight>
void MultiplyFactors(const PackedUpdate& update, const float* const* in, float* const* out) {
  HWY_ALIGN float inner[kRows][kMaxAdapterRank];
  std::array<float*, kRows> inner_rows;
  for (int row = 0; row < kRows; ++row) inner_rows[row] = inner[row];
  MultiplyFactor<kRows, Weight>(update.a, update.scale, in, inner_rows.data());
  MultiplyFactor<kRows, Weight>(update.b, /*scale=*/1, inner_rows.data(), out);
}

template <class Weight>
void MultiplyLowRankRows(const PackedUpdate& update, std::span<const float* const> in,
                         std::span<float* const> out) {
  size_t row = 0;
  for (; row + kFactorRows <= in.size(); row += kFactorRows) {
    MultiplyFactors<kFactorRows, Weight>(update, &in[row], &out[row]);
  }
  for (; row < in.size(); ++row) MultiplyFactors<1, Weight>(update, &in[row], &out[row]);
}

}  // namespace

void LowRankForTarget(const PackedUpdate& update, Precision precision,
                      std::span<const float* const> in, std::span<float* const> out) {
  if (precision == Precision::kFloat32) return MultiplyLowRankRows<float>(update, in, out);
  MultiplyLowRankRows<hwy::bfloat16_t>(update, in, out);
}

}  // namespace tandem::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::cpu {

HWY_EXPORT(LowRankForTarget);

void MultiplyLowRank(const PackedUpdate& update, Precision precision,
                     std::span<const float* const> in, std::span<float* const> out) {
  HWY_DYNAMIC_DISPATCH(LowRankForTarget)(update, precision, in, out);
}

}  // namespace tandem::cpu
#endif
