// Vector types and functions shared by the kernels. Highway includes this once for each target.
#if defined(TANDEM_KERNELS_CPU_SIMD_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TANDEM_KERNELS_CPU_SIMD_INL_H_
#undef TANDEM_KERNELS_CPU_SIMD_INL_H_
#else
#define TANDEM_KERNELS_CPU_SIMD_INL_H_
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <cmath>
#include <limits>
#include <type_traits>

#include "proto/sampling/portable_math.h"

// Loops over a tile's registers must unroll fully, or the tile lives in memory.
#define TANDEM_UNROLL _Pragma("GCC unroll 32")

HWY_BEFORE_NAMESPACE();
namespace tandem::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, 16>;
using Words = hn::RebindToUnsigned<Floats>;
using Vector = hn::Vec<Floats>;
inline constexpr Floats kFloats;
inline constexpr Words kWords;
inline constexpr int kLanes = hn::MaxLanes(kFloats);
inline constexpr int kRegisters = HWY_REGISTERS;

HWY_INLINE Vector Splat(float value) { return hn::Set(kFloats, value); }

HWY_INLINE Vector Widen(const float* from) { return hn::LoadU(kFloats, from); }

template <class Half>
HWY_INLINE Vector Widen(const Half* from) {
  return hn::PromoteTo(kFloats, hn::LoadU(hn::Rebind<Half, Floats>(), from));
}

// E4M3 codes. Moved to the places of a float16's bits, they are too small by 2^8.
HWY_INLINE Vector Widen(const std::byte* codes) {
  const hn::Rebind<int16_t, Floats> halves;
  const auto narrow =
      hn::LoadU(hn::Rebind<int8_t, Floats>(), reinterpret_cast<const int8_t*>(codes));
  const auto bits =
      hn::AndNot(hn::Set(halves, 0x4000), hn::ShiftLeft<7>(hn::PromoteTo(halves, narrow)));
  const auto small =
      hn::PromoteTo(kFloats, hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), bits));
  return hn::Mul(small, Splat(0x1p8F));
}

// Rounds as the instruction for it does, where there is one: to the nearest, ties to even, and a
// subnormal to zero.
HWY_INLINE auto RoundToBFloat16(Vector values) {
#if !HWY_AVX3_HAVE_F32_TO_BF16C
  const auto subnormal = hn::Lt(hn::Abs(values), Splat(std::numeric_limits<float>::min()));
  values = hn::IfThenElse(subnormal, hn::And(values, Splat(-0.0F)), values);
#endif
  return hn::DemoteTo(hn::Rebind<hwy::bfloat16_t, Floats>(), values);
}

HWY_INLINE void StoreAs(Vector values, float* to) { hn::StoreU(values, kFloats, to); }

HWY_INLINE void StoreAs(Vector values, hwy::bfloat16_t* to) {
  hn::StoreU(RoundToBFloat16(values), hn::Rebind<hwy::bfloat16_t, Floats>(), to);
}

// Lanes past `count` read as `fill`.
HWY_INLINE Vector LoadUpTo(const float* from, int count, float fill = 0) {
  return count >= kLanes ? Widen(from) : hn::LoadNOr(Splat(fill), kFloats, from, HWY_MAX(count, 0));
}

HWY_INLINE void StoreUpTo(Vector values, float* to, int count) {
  if (count >= kLanes) {
    hn::StoreU(values, kFloats, to);
  } else if (count > 0) {
    hn::StoreN(values, kFloats, to, count);
  }
}

// portable::ExpFloat in each lane, bit for bit.
HWY_INLINE Vector Exp(Vector x) {
  const auto underflows = hn::Lt(x, Splat(portable::kExpMin));
  x = hn::IfThenElse(hn::Gt(x, Splat(portable::kExpMax)), Splat(portable::kExpMax), x);
  const Vector n = hn::Round(hn::Mul(x, Splat(portable::kLog2E)));
  const Vector r = hn::Sub(hn::Sub(x, hn::Mul(n, Splat(portable::kLn2High))),
                           hn::Mul(n, Splat(portable::kLn2Low)));
  Vector sum = Splat(portable::kExpSeries[0]);
  TANDEM_UNROLL
  for (size_t i = 1; i < portable::kExpSeries.size(); ++i) {
    sum = hn::Add(hn::Mul(sum, r), Splat(portable::kExpSeries[i]));
  }
  // Adding 2^23 leaves the biased exponent in the low bits.
  const auto exponent = hn::BitCast(kWords, hn::Add(n, Splat(0x1p23F + 127)));
  const Vector power = hn::BitCast(kFloats, hn::ShiftLeft<23>(exponent));
  return hn::IfThenZeroElse(underflows, hn::Mul(sum, power));
}

// A sum across lanes has this many partial sums on every target, whatever its vectors' width.
inline constexpr int kPartialSums = 16;

// Adds lane i + n/2 to lane i of the n lanes, until one is left.
template <class Tag>
HWY_INLINE float SumByHalves(Tag /*tag*/, hn::Vec<Tag> sums) {
  if constexpr (hn::MaxLanes(Tag()) == 1) {
    return hn::GetLane(sums);
  } else {
    const hn::Half<Tag> half;
    return SumByHalves(half, hn::Add(hn::LowerHalf(half, sums), hn::UpperHalf(half, sums)));
  }
}

// Sums the terms [begin, end), with term i in partial sum i % kPartialSums. add(i, sums) returns
// `sums` plus the terms from i on. The range is widened to multiples of kPartialSums, and the terms
// that this adds must be 0.
template <class AddTerms>
HWY_INLINE float SumAcrossLanes(int begin, int end, AddTerms add) {
  constexpr int kVectors = kPartialSums / kLanes;
  Vector sums[kVectors];
  TANDEM_UNROLL
  for (int v = 0; v < kVectors; ++v) sums[v] = hn::Zero(kFloats);
  for (int i = begin / kPartialSums * kPartialSums; i < end; i += kPartialSums) {
    TANDEM_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[v] = add(i + v * kLanes, sums[v]);
  }
  TANDEM_UNROLL
  for (int half = kVectors / 2; half > 0; half /= 2) {
    TANDEM_UNROLL
    for (int v = 0; v < half; ++v) sums[v] = hn::Add(sums[v], sums[v + half]);
  }
  return SumByHalves(kFloats, sums[0]);
}

HWY_INLINE float DotProduct(const float* a, const float* b, int count) {
  return SumAcrossLanes(0, count, [&](int i, Vector sums) HWY_ATTR {
    return hn::MulAdd(LoadUpTo(a + i, count - i), LoadUpTo(b + i, count - i), sums);
  });
}

HWY_INLINE void Normalize(const float* in, const float* weight, int count, float epsilon,
                          float* out) {
  const Vector scale = Splat(1 / std::sqrt(DotProduct(in, in, count) / count + epsilon));
  for (int i = 0; i < count; i += kLanes) {
    const Vector x = hn::Mul(LoadUpTo(in + i, count - i), scale);
    StoreUpTo(hn::Mul(x, LoadUpTo(weight + i, count - i)), out + i, count - i);
  }
}

}  // namespace tandem::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
