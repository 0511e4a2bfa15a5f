// Rounding inputs to integers, and their dot products. Highway includes this for each target.
#if defined(TANDEM_KERNELS_CPU_MATMUL_DOTS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TANDEM_KERNELS_CPU_MATMUL_DOTS_INL_H_
#undef TANDEM_KERNELS_CPU_MATMUL_DOTS_INL_H_
#else
#define TANDEM_KERNELS_CPU_MATMUL_DOTS_INL_H_
#endif

#include <algorithm>
#include <cstring>
#include <limits>

#include "kernels/cpu/vector/matmul_blocks-inl.h"
#include "kernels/cpu/vector/matmul_tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::cpu::HWY_NAMESPACE {

using IntegerSum = hn::Vec<Integers>;

HWY_INLINE hn::Vec<Words> SplatWord(const void* from) {
  uint32_t word = 0;
  std::memcpy(&word, from, sizeof(word));
  return hn::Set(kWords, word);
}

// Whether no code of a type stands for a byte above 15.
inline bool AreNibbles(DType type) {
  return TraitsOf(type).bits == 4 && TraitsOf(type).table == nullptr;
}

// A dot adds the products of four columns to sums that began as Start(s). Finish(sum, s) is then s
// plus all the products. That is exact, so each target may take the instructions that suit it.
struct PlainIntegerSums {
  static HWY_INLINE IntegerSum Start(int32_t start) { return hn::Set(kIntegers, start); }
  static HWY_INLINE IntegerSum Finish(IntegerSum sum, int32_t /*start*/) { return sum; }
};

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL
inline constexpr bool kHasByteDotInstruction = true;

// One instruction multiplies four unsigned weights by four signed inputs.
struct ByteDot : PlainIntegerSums {
  using Input = int8_t;

  static HWY_INLINE IntegerSum Add(Quads weights, const Input* in, IntegerSum sum) {
    const auto inputs = hn::BitCast(hn::RebindToSigned<Bytes>(), SplatWord(in));
    return hn::SumOfMulQuadAccumulate(kIntegers, hn::BitCast(kBytes, weights), inputs, sum);
  }
};
using NibbleDot = ByteDot;
#else
inline constexpr bool kHasByteDotInstruction = false;
using Shorts = hn::Repartition<int16_t, Floats>;

// Inputs are held in 16 bits: a quad's even columns, and then its odd ones.
struct ByteDot : PlainIntegerSums {
  using Input = int16_t;

  static HWY_INLINE IntegerSum Add(Quads weights, const Input* in, IntegerSum sum) {
    const auto both = hn::BitCast(hn::RebindToUnsigned<Shorts>(), weights);
    const auto add = [&](auto two_weights, const Input* two_inputs) HWY_ATTR {
      sum = hn::Add(sum, hn::WidenMulPairwiseAdd(kIntegers, hn::BitCast(Shorts(), two_weights),
                                                 hn::BitCast(Shorts(), SplatWord(two_inputs))));
    };
    add(hn::ShiftRight<8>(hn::ShiftLeft<8>(both)), in);
    add(hn::ShiftRight<8>(both), in + 2);
    return sum;
  }
};

// Half the work: a lane is two sums of 16 bits, in each of which a group's 16 products fit.
struct NibbleDot {
  using Input = int8_t;
  static_assert(kMatrixBlock / 2 * 15 * 127 <= std::numeric_limits<int16_t>::max());

  static HWY_INLINE IntegerSum Start(int32_t /*start*/) { return hn::Zero(kIntegers); }

  static HWY_INLINE IntegerSum Add(Quads weights, const Input* in, IntegerSum sum) {
    const auto inputs = hn::BitCast(hn::RebindToSigned<Bytes>(), SplatWord(in));
    const auto pairs = hn::SatWidenMulPairwiseAdd(Shorts(), hn::BitCast(kBytes, weights), inputs);
    return hn::BitCast(kIntegers, hn::Add(hn::BitCast(Shorts(), sum), pairs));
  }

  static HWY_INLINE IntegerSum Finish(IntegerSum sum, int32_t start) {
    const auto both =
        hn::WidenMulPairwiseAdd(kIntegers, hn::BitCast(Shorts(), sum), hn::Set(Shorts(), 1));
    return hn::Add(both, hn::Set(kIntegers, start));
  }
};
#endif

// One row's share of InputGroupColumns, which is rounded to 8 bits under a scale of its own.
struct InputGroup {
  float scale;
  int32_t start;  // Of each integer sum. It cancels the zero of the weights' unsigned bytes.
  float total;    // Of the rounded inputs, which the weights' offset multiplies.
};

// The arithmetic of the default precision. A tile's inputs are [columns / kLeastGroup, its rows,
// kLeastGroup], and after the room for kTileRows rows come its InputGroups: [groups, its rows].
template <class Dot>
struct RoundedInputs {
  static constexpr bool kReadsBlocks = true;
  using Input = typename Dot::Input;

  static const InputGroup* Groups(const Input* tile, const PackedMatrix& weights) {
    return reinterpret_cast<const InputGroup*>(tile + kTileRows * weights.padded_columns());
  }
};

template <class Dot>
size_t TileInputs(RoundedInputs<Dot> /*kind*/, const PackedMatrix& weights) {
  const size_t groups = weights.padded_columns() / InputGroupColumns(weights.shape());
  const size_t group_inputs = groups * sizeof(InputGroup) / sizeof(typename Dot::Input);
  return kTileRows * (weights.padded_columns() + hwy::RoundUpTo(group_inputs, kMatrixBlock));
}

template <class Dot>
void PackTile(RoundedInputs<Dot> /*kind*/, const MatMulArgs& args, const Tile& tile,
              typename Dot::Input* to) {
  constexpr float kSmallestRange = 1e-30F;  // Keeps the inverse of a scale finite.
  constexpr float kLargest = std::numeric_limits<int8_t>::max();
  const hn::Rebind<typename Dot::Input, Floats> narrow;
  const int padded = args.weights.padded_columns();
  const int columns = args.in.columns;
  const int width = InputGroupColumns(args.weights.shape());
  const int zero = ZeroOf(args.weights.shape().type);
  const size_t rows = tile.rows.size();
  auto* groups = reinterpret_cast<InputGroup*>(to + kTileRows * padded);
  for (const int row : tile.rows) {
    const float* from = args.in.row(row / args.groups.fan_out);
    InputGroup* group = groups++;
    for (int first = 0; first < padded; first += width, group += rows) {
      Vector largest = Splat(kSmallestRange);
      bool finite = true;
      for (int column = first; column < first + width; column += kLanes) {
        const Vector x = LoadUpTo(from + column, columns - column);
        largest = hn::Max(largest, hn::Abs(x));
        finite &= hn::AllTrue(kFloats, hn::IsFinite(x));
      }
      const float scale = hn::ReduceMax(kFloats, largest) / kLargest;
      const Vector inverse = Splat(1 / scale);
      IntegerSum sums = hn::Zero(kIntegers);
      for (int column = first; column < first + width; column += kLanes) {
        IntegerSum x = hn::Zero(kIntegers);
        if (finite) x = hn::NearestInt(hn::Mul(LoadUpTo(from + column, columns - column), inverse));
        sums = hn::Add(sums, x);
        if (sizeof(*to) == 2) x = hn::Per4LaneBlockShuffle<3, 1, 2, 0>(x);
        hn::StoreU(hn::DemoteTo(narrow, x), narrow,
                   to + column / kLeastGroup * rows * kLeastGroup + column % kLeastGroup);
      }
      const int total = hn::ReduceSum(kIntegers, sums);
      *group = {finite ? scale : NAN, -zero * total, scale * total};
    }
    to += kLeastGroup;
  }
}

}  // namespace tandem::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
