// How a product reads each type of weight. Highway includes this once for each target.
#if defined(TANDEM_KERNELS_CPU_MATMUL_ARITHMETIC_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TANDEM_KERNELS_CPU_MATMUL_ARITHMETIC_INL_H_
#undef TANDEM_KERNELS_CPU_MATMUL_ARITHMETIC_INL_H_
#else
#define TANDEM_KERNELS_CPU_MATMUL_ARITHMETIC_INL_H_
#endif

#include <xmmintrin.h>

#include "kernels/cpu/packed_matrix.h"
#include "kernels/cpu/vector/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::cpu::HWY_NAMESPACE {

// A format gives the weights of one vector of a panel, for each column of a step.
template <class Weight>
struct PlainFormat {
  static constexpr int kStepColumns = 2;
  static constexpr size_t kStepBytes = 4 * kLanes * sizeof(Weight);
  static constexpr size_t kScaleBytes = 0;

  static HWY_INLINE Vector Column(const std::byte* step, int column, int vector) {
    if constexpr (std::is_same_v<Weight, hwy::bfloat16_t>) {
      const auto pairs =
          hn::Load(kWords, reinterpret_cast<const uint32_t*>(step) + vector * kLanes);
      return hn::BitCast(kFloats, column == 0 ? hn::ShiftLeft<16>(pairs)
                                              : hn::And(pairs, hn::Set(kWords, 0xFFFF0000)));
    } else {
      return Widen(reinterpret_cast<const Weight*>(step) + (2 * column + vector) * kLanes);
    }
  }
};

// A code is moved into a float16, which then has 2^-8 of its value, subnormals included.
struct Float8Format {
  static constexpr int kStepColumns = 2;
  static constexpr size_t kStepBytes = 4 * kLanes;
  static constexpr size_t kScaleBytes = 2 * kLanes * sizeof(float);

  static HWY_INLINE Vector Scale(const std::byte* scales, int vector) {
    return hn::Mul(Widen(reinterpret_cast<const float*>(scales) + vector * kLanes), Splat(0x1p8F));
  }

  static HWY_INLINE Vector Column(const std::byte* step, int column, int vector) {
    const hn::Rebind<int16_t, Floats> shorts;
    const auto* codes = reinterpret_cast<const int8_t*>(step) + (2 * column + vector) * kLanes;
    const auto wide = hn::PromoteTo(shorts, hn::LoadU(hn::Rebind<int8_t, Floats>(), codes));
    const auto bits = hn::AndNot(hn::Set(shorts, 0x4000), hn::ShiftLeft<7>(wide));
    return hn::PromoteTo(kFloats, hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), bits));
  }
};

struct Float4Format {
  static constexpr int kStepColumns = 8;
  static constexpr size_t kStepBytes = 8 * kLanes;
  static constexpr size_t kScaleBytes = 2 * kLanes;

  static HWY_INLINE Vector Scale(const std::byte* scales, int vector) {
    const auto* codes = reinterpret_cast<const uint8_t*>(scales) + vector * kLanes;
    const auto exponents = hn::PromoteTo(kWords, hn::LoadU(hn::Rebind<uint8_t, Floats>(), codes));
    return hn::BitCast(kFloats, hn::ShiftLeft<23>(exponents));
  }

  static HWY_INLINE Vector Column(const std::byte* step, int column, int vector) {
    const auto* words = reinterpret_cast<const uint32_t*>(step) + vector * kLanes;
    const auto codes = hn::ShiftRightSame(hn::LoadU(kWords, words), 4 * column);
    alignas(64) static constexpr float kValues[] = {0,     0.5,  1,  1.5,  2,  3,  4,  6,
                                                    -0.0F, -0.5, -1, -1.5, -2, -3, -4, -6};
    const auto look_up = [](auto indices) HWY_ATTR {
      return hn::TableLookupLanes(hn::Load(kFloats, kValues), hn::IndicesFromVec(kFloats, indices));
    };
    if constexpr (kLanes == 16) return look_up(hn::And(codes, hn::Set(kWords, 15)));
    const auto magnitude = hn::And(codes, hn::Set(kWords, 7));
    const Vector sign = hn::And(hn::BitCast(kFloats, hn::ShiftLeft<28>(codes)), Splat(-0.0F));
    if constexpr (kLanes == 8) return hn::Or(look_up(magnitude), sign);
    // Read as a float's exponent and mantissa, the codes of 0 and 0.5 give 0.5 and 0.75.
    const Vector x =
        hn::BitCast(kFloats, hn::ShiftLeft<22>(hn::Add(magnitude, hn::Set(kWords, 252))));
    return hn::Or(hn::Min(x, hn::Sub(hn::Add(x, x), Splat(1))), sign);
  }
};

// An arithmetic adds one step of one panel to the sums of kRows rows. This one widens and scales
// each weight first, so a quantised matrix gives the very bits of its float32 twin.
template <class Format, bool kLastColumnFirst = false>
struct Widened : Format {
  using Input = float;

  template <int kRows>
  static HWY_INLINE void Step(const Input* in, const std::byte* step, const Vector (&scales)[2],
                              Vector (&sums)[kRows][2]) {
    TANDEM_UNROLL
    for (int i = 0; i < Format::kStepColumns; ++i) {
      const int column = kLastColumnFirst ? Format::kStepColumns - 1 - i : i;
      Vector first = Format::Column(step, column, 0);
      Vector second = Format::Column(step, column, 1);
      if constexpr (Format::kScaleBytes > 0) {
        first = hn::Mul(first, scales[0]);
        second = hn::Mul(second, scales[1]);
      }
      TANDEM_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Vector x = Splat(in[row * kMatrixBlock + column]);
        sums[row][0] = hn::MulAdd(x, first, sums[row][0]);
        sums[row][1] = hn::MulAdd(x, second, sums[row][1]);
      }
    }
  }

  static HWY_INLINE void Pack(Vector values, Input* to) { hn::Store(values, kFloats, to); }
};

// Bfloat16 weights times inputs that are rounded to bfloat16. Where it exists, one instruction adds
// two columns: the odd one and then the even one, each as a fused multiply-add that takes
// subnormals for zeros. Other targets do just that, under FlushSubnormals.
#if HWY_NATIVE_DOT_BF16 && HWY_ARCH_X86
struct PairedBFloat16 : PlainFormat<hwy::bfloat16_t> {
  using Input = hwy::bfloat16_t;

  template <int kRows>
  static HWY_INLINE void Step(const Input* in, const std::byte* step,
                              const Vector (& /*scales*/)[2], Vector (&sums)[kRows][2]) {
    const hn::Repartition<Input, Floats> pairs;
    const auto first = hn::Load(pairs, reinterpret_cast<const Input*>(step));
    const auto second = hn::Load(pairs, reinterpret_cast<const Input*>(step) + 2 * kLanes);
    Vector unused = hn::Zero(kFloats);
    TANDEM_UNROLL
    for (int row = 0; row < kRows; ++row) {
      uint32_t pair = 0;
      hwy::CopyBytes<sizeof(pair)>(in + row * kMatrixBlock, &pair);
      const auto x = hn::BitCast(pairs, hn::Set(kWords, pair));
      sums[row][0] = hn::ReorderWidenMulAccumulate(kFloats, x, first, sums[row][0], unused);
      sums[row][1] = hn::ReorderWidenMulAccumulate(kFloats, x, second, sums[row][1], unused);
    }
  }

  static HWY_INLINE void Pack(Vector values, Input* to) { StoreAs(values, to); }
};
#else
struct PairedBFloat16 : Widened<PlainFormat<hwy::bfloat16_t>, /*kLastColumnFirst=*/true> {
  static HWY_INLINE void Pack(Vector values, Input* to) {
    hn::Store(hn::PromoteTo(kFloats, RoundToBFloat16(values)), kFloats, to);
  }
};
#endif

// While it lives, this thread takes subnormal operands and results for zeros.
class FlushSubnormals {
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | kFlushToZero | kDenormalsAreZero); }
  FlushSubnormals(const FlushSubnormals&) = delete;
  FlushSubnormals& operator=(const FlushSubnormals&) = delete;
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned kFlushToZero = 0x8000;
  static constexpr unsigned kDenormalsAreZero = 0x40;

  const unsigned saved_ = _mm_getcsr();
};

}  // namespace tandem::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
