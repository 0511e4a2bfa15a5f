// Reading a panel's blocks of integer codes. Highway includes this for each target.
#if defined(TANDEM_KERNELS_CPU_MATMUL_BLOCKS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TANDEM_KERNELS_CPU_MATMUL_BLOCKS_INL_H_
#undef TANDEM_KERNELS_CPU_MATMUL_BLOCKS_INL_H_
#else
#define TANDEM_KERNELS_CPU_MATMUL_BLOCKS_INL_H_
#endif

#include "kernels/cpu/packed_matrix.h"
#include "kernels/cpu/vector/matmul_tiles-inl.h"
#include "kernels/formats/codes.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::cpu::HWY_NAMESPACE {

using Integers = hn::RebindToSigned<Floats>;
using Bytes = hn::Repartition<uint8_t, Floats>;
using Quads = hn::Vec<Words>;  // In each lane, the unsigned bytes of four columns.
inline constexpr Integers kIntegers;
inline constexpr Bytes kBytes;

inline constexpr int kPanelFeatures = 2 * kLanes;
inline constexpr size_t kPanelWordBytes = kPanelFeatures * sizeof(uint32_t);
inline constexpr int kLeastGroup = 16;
inline constexpr int kTableZero = 128;

// A level is its unsigned byte less this.
inline int ZeroOf(DType type) {
  return TraitsOf(type).table != nullptr ? kTableZero : TraitsOf(type).zero_code;
}

// Turns codes of kCodeBits into unsigned bytes, through the type's table if kLooksUp.
template <int kCodeBits, bool kLooksUp = false>
class CodeReader {
 public:
  static constexpr int kBits = kCodeBits;
  static constexpr size_t kRunBytes = kBits * kPanelWordBytes;  // Of kMatrixBlock columns.

  HWY_INLINE CodeReader()
    requires(!kLooksUp)
      : table_(hn::Zero(kBytes)) {}

  HWY_INLINE explicit CodeReader(DType type) : table_(hn::Zero(kBytes)) {
    if constexpr (kLooksUp) {
      const auto* levels = reinterpret_cast<const uint8_t*>(TraitsOf(type).table->data());
      table_ = hn::Add(hn::LoadDup128(kBytes, levels), hn::Set(kBytes, kTableZero));
    }
  }

  // One of the eight quads of a run of kMatrixBlock columns, for one of the panel's two vectors.
  HWY_INLINE Quads Read(const std::byte* run, int quad, int vector) const {
    const auto word = [&](int index) HWY_ATTR {
      return hn::LoadU(kWords, reinterpret_cast<const uint32_t*>(run + index * kPanelWordBytes) +
                                   vector * kLanes);
    };
    if constexpr (kBits == 8) return word(quad);
    const Quads low =
        hn::And(hn::ShiftRightSame(word(quad / 2), quad % 2 * 4), hn::Set(kWords, 0x0F0F0F0F));
    if constexpr (kLooksUp) {
      return hn::BitCast(kWords, hn::TableLookupBytes(table_, hn::BitCast(kBytes, low)));
    } else if constexpr (kBits == 5 || kBits == 6) {
      constexpr int kHighBits = kBits - 4;
      const Quads high = word(4 + quad * kHighBits / 8);
      const int at = quad * kHighBits % 8;
      const Quads moved =
          at < 4 ? hn::ShiftLeftSame(high, 4 - at) : hn::ShiftRightSame(high, at - 4);
      return hn::OrAnd(low, moved, hn::Set(kWords, ((1U << kHighBits) - 1) * 0x10101010));
    }
    return low;
  }

 private:
  hn::Vec<Bytes> table_;
};

// The scale and the offset of each group of one block, with the block's own factors multiplied in.
struct BlockFactors {
  HWY_ALIGN float scales[kBlockColumns / kLeastGroup][kPanelFeatures];
  HWY_ALIGN float offsets[kBlockColumns / kScaleGroup][kPanelFeatures];  // If the type has any.
};

inline bool HasOffsets(DType type) {
  return TraitsOf(type).factors[kGroupOffset] != ScaleType::kNone;
}

// Calls use(i, vector) for each of `count` vectors of numbers.
template <class Use>
HWY_INLINE void ForEachVector(ScaleType type, const std::byte* from, int count, Use use) {
  const auto each = [&](const auto* numbers, auto widen) HWY_ATTR {
    for (int i = 0; i < count; i += 2) {
      use(i, widen(numbers + i * kLanes));
      use(i + 1, widen(numbers + (i + 1) * kLanes));
    }
  };
  const auto floats = [](const auto* numbers) HWY_ATTR { return Widen(numbers); };
  const auto integers = [](const int8_t* numbers) HWY_ATTR {
    const auto narrow = hn::LoadU(hn::Rebind<int8_t, Floats>(), numbers);
    return hn::ConvertTo(kFloats, hn::PromoteTo(kIntegers, narrow));
  };
  switch (type) {
    case ScaleType::kFloat32:
      return each(reinterpret_cast<const float*>(from), floats);
    case ScaleType::kFloat16:
      return each(reinterpret_cast<const hwy::float16_t*>(from), floats);
    case ScaleType::kBFloat16:
      return each(reinterpret_cast<const hwy::bfloat16_t*>(from), floats);
    case ScaleType::kInt8:
      return each(reinterpret_cast<const int8_t*>(from), integers);
    case ScaleType::kE4M3:
      return each(from, floats);
    default:
      return;
  }
}

inline HWY_NOINLINE void ReadFactors(const PackedMatrix& weights, const std::byte* panel, int block,
                                     BlockFactors& out) {
  const TypeTraits& traits = TraitsOf(weights.shape().type);
  const BlockLayout& layout = weights.block_layout(block);
  const std::byte* start = panel + weights.block_start(block);
  const auto read = [&](RowFactor of_group, RowFactor of_block, float* to) HWY_ATTR {
    Vector outer[2] = {Splat(1), Splat(1)};
    ForEachVector(traits.factors[of_block],
                  traits.row_is_block ? panel : start + layout.factors[of_block], 2,
                  [&](int i, Vector numbers) HWY_ATTR { outer[i % 2] = numbers; });
    const ScaleType type = traits.factors[of_group];
    ForEachVector(type == ScaleType::kAnyFloat ? weights.shape().scale_type : type,
                  start + layout.factors[of_group], 2 * layout.groups,
                  [&](int i, Vector numbers) HWY_ATTR {
                    hn::Store(hn::Mul(numbers, outer[i % 2]), kFloats, to + i * kLanes);
                  });
  };
  read(kGroupScale, kBlockScale, out.scales[0]);
  if (traits.factors[kGroupOffset] == ScaleType::kNone) return;
  read(kGroupOffset, kBlockOffset, out.offsets[0]);
  for (int i = 0; traits.offset_in_steps && i < 2 * layout.groups; ++i) {
    float* offsets = out.offsets[i / 2] + i % 2 * kLanes;
    hn::Store(hn::Mul(Widen(offsets), Widen(out.scales[i / 2] + i % 2 * kLanes)), kFloats, offsets);
  }
}

// Calls use(reader) with the CodeReader of a type that has under 8 bits.
template <class Use>
HWY_INLINE void WithCodeReader(DType type, Use use) {
  const TypeTraits& traits = TraitsOf(type);
  if (traits.table != nullptr) return use(CodeReader<4, true>(type));
  if (traits.bits == 4) return use(CodeReader<4>(type));
  if (traits.bits == 5) return use(CodeReader<5>(type));
  use(CodeReader<6>(type));
}

// Fetches weights into the L1 cache, evenly, while a panel is multiplied. It keeps over a block
// ahead, and so ends in the next panel.
class PanelFetcher {
 public:
  // It is done once it has been told of so many `columns`.
  PanelFetcher(const std::byte* panel, size_t bytes, size_t columns)
      : next_(panel + kLookahead),
        goal_(next_),
        stride_(hwy::DivCeil(bytes, columns / kStepColumns)) {}

  // `columns` is a multiple of kStepColumns.
  HWY_INLINE void Advance(size_t columns) {
    goal_ += columns / kStepColumns * stride_;
    for (; next_ < goal_; next_ += kLineBytes) __builtin_prefetch(next_);
  }

 private:
  static constexpr size_t kLookahead = 12 << 10;
  static constexpr size_t kStepColumns = kLeastGroup / 2;

  const std::byte* next_;
  const std::byte* goal_;
  size_t stride_;
};

// One block of a panel in the same form whatever its type, so that few kernels multiply them all.
// It stays in the L1 cache while several tiles of rows use it.
struct UnpackedBlock {
  // Reads the factors, and leaves the codes in the panel.
  void Open(const PackedMatrix& weights, const std::byte* panel, int block) {
    ReadFactors(weights, panel, block, factors);
    columns = weights.block_layout(block).columns;
    bits = TraitsOf(weights.shape().type).bits;
    codes = panel + weights.block_start(block) + weights.block_layout(block).codes;
  }

  // Turns codes of under 8 bits into bytes, and tells `fetcher` of the block's columns.
  HWY_NOINLINE void WidenCodes(DType type, PanelFetcher& fetcher) {
    WithCodeReader(type, [&]<class Reader>(const Reader& reader) HWY_ATTR {
      const std::byte* run = codes;
      uint32_t* HWY_RESTRICT to = room;
      for (int left = columns; left > 0; left -= kMatrixBlock, run += Reader::kRunBytes) {
        fetcher.Advance(kMatrixBlock);
        TANDEM_UNROLL
        for (int i = 0; i < 16; ++i, to += kLanes) {
          hn::Store(reader.Read(run, i / 2, i % 2), kWords, to);
        }
      }
    });
    bits = 8;
    codes = reinterpret_cast<const std::byte*>(room);
  }

  // Codes of 8 bits, as [columns / 4, kPanelFeatures].
  const uint32_t* quads() const { return reinterpret_cast<const uint32_t*>(codes); }

  int columns;
  int bits;  // Of a code.
  const std::byte* codes;
  BlockFactors factors;
  HWY_ALIGN uint32_t room[kBlockColumns / 4 * kPanelFeatures];
};

}  // namespace tandem::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
