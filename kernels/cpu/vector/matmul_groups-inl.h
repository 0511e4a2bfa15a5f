// Adding one block's groups of integer products to a tile. Highway includes this for each target.
#if defined(TANDEM_KERNELS_CPU_MATMUL_GROUPS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TANDEM_KERNELS_CPU_MATMUL_GROUPS_INL_H_
#undef TANDEM_KERNELS_CPU_MATMUL_GROUPS_INL_H_
#else
#define TANDEM_KERNELS_CPU_MATMUL_GROUPS_INL_H_
#endif

#include <algorithm>
#include <bit>

#include "kernels/cpu/vector/matmul_dots-inl.h"

#if HWY_COMPILER_GCC_ACTUAL
// That pass keeps a second copy of every sum, and the loop then runs out of registers.
#define TANDEM_KEEP_SUMS_IN_REGISTERS [[gnu::optimize("no-tree-pre")]]
#else
#define TANDEM_KEEP_SUMS_IN_REGISTERS
#endif

HWY_BEFORE_NAMESPACE();
namespace tandem::cpu::HWY_NAMESPACE {

// How the groups of a matrix's inputs meet those of its weights.
struct GroupSizes {
  explicit GroupSizes(const MatrixShape& shape)
      : columns(InputGroupColumns(shape)),
        shift(std::countr_zero<unsigned>(shape.scale_columns / columns)),
        has_offsets(HasOffsets(shape.type)) {}

  int columns;  // Of a group of inputs.
  int shift;    // From the number of such a group to that of its weights' scale.
  bool has_offsets;
};

// Every kernel of the default precision adds to a total in this order, which is why they give the
// same bits: block by block, first AddGroup for each group, and then AddOffsets.

// Adds a group's exact sums to one vector of a row's totals. `inputs` is a copy, or it would be
// read again after every store.
template <class Dot>
HWY_INLINE Vector AddGroup(IntegerSum sum, InputGroup inputs, Vector scales, Vector total) {
  const Vector exact = hn::ConvertTo(kFloats, Dot::Finish(sum, inputs.start));
  return hn::MulAdd(exact, hn::Mul(scales, Splat(inputs.scale)), total);
}

template <class Dot>
HWY_INLINE void AddGroup(IntegerSum sum, InputGroup inputs, Vector scales, float* total) {
  hn::Store(AddGroup<Dot>(sum, inputs, scales, Widen(total)), kFloats, total);
}

// Adds what the offsets of a block of `columns` give to kRows of a tile's `tile_rows`.
template <int kRows>
HWY_INLINE void AddOffsets(const BlockFactors& factors, int columns, GroupSizes sizes,
                           const InputGroup* groups, int tile_rows, Vector (&sums)[2 * kRows]) {
  int group = 0;
  do {
    const float* offsets = factors.offsets[group >> sizes.shift];
    TANDEM_UNROLL
    for (int i = 0; i < 2 * kRows; ++i) {
      sums[i] = hn::MulAdd(Widen(offsets + i % 2 * kLanes), Splat(groups[i / 2].total), sums[i]);
    }
    groups += tile_rows;
  } while (++group * sizes.columns < columns);
}

// The same for a whole tile, whose `totals` are [kRows, kPanelFeatures].
template <int kRows>
HWY_INLINE void AddOffsets(const BlockFactors& factors, int columns, GroupSizes sizes,
                           const InputGroup* groups, float* totals) {
  Vector sums[2 * kRows];
  TANDEM_UNROLL
  for (int i = 0; i < 2 * kRows; ++i) sums[i] = Widen(totals + i * kLanes);
  AddOffsets<kRows>(factors, columns, sizes, groups, kRows, sums);
  TANDEM_UNROLL
  for (int i = 0; i < 2 * kRows; ++i) hn::Store(sums[i], kFloats, totals + i * kLanes);
}

// Adds the products of one block to `totals`, which is [kRows, kPanelFeatures].
template <class Dot, int kRows>
TANDEM_KEEP_SUMS_IN_REGISTERS HWY_NOINLINE void AddBlock(
    const UnpackedBlock& block, GroupSizes sizes, const typename Dot::Input* in,
    const InputGroup* groups, PanelFetcher& shared_fetcher, float* HWY_RESTRICT totals) {
  PanelFetcher fetcher = shared_fetcher;
  const uint32_t* quads = block.quads();
  const InputGroup* const first_groups = groups;
  for (int group = 0; group * sizes.columns < block.columns; ++group, groups += kRows) {
    IntegerSum sums[kRows][2];
    TANDEM_UNROLL
    for (int row = 0; row < kRows; ++row)
      sums[row][0] = sums[row][1] = Dot::Start(groups[row].start);
    // As a do-while loop, this makes GCC spill the sums.
    for (int left = sizes.columns; left > 0; left -= kLeastGroup) {
      fetcher.Advance(kLeastGroup);
#pragma GCC unroll 1
      for (int column = 0; column < kLeastGroup; column += 4, quads += kPanelFeatures) {
        const Quads first = hn::LoadU(kWords, quads);
        const Quads second = hn::LoadU(kWords, quads + kLanes);
        TANDEM_UNROLL
        for (int row = 0; row < kRows; ++row) {
          sums[row][0] = Dot::Add(first, in + row * kLeastGroup + column, sums[row][0]);
          sums[row][1] = Dot::Add(second, in + row * kLeastGroup + column, sums[row][1]);
        }
      }
      in += kRows * kLeastGroup;
    }
    const float* scales = block.factors.scales[group >> sizes.shift];
    const Vector first_scales = Widen(scales);
    const Vector second_scales = Widen(scales + kLanes);
    TANDEM_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const InputGroup inputs = groups[row];
      AddGroup<Dot>(sums[row][0], inputs, first_scales, totals + row * kPanelFeatures);
      AddGroup<Dot>(sums[row][1], inputs, second_scales, totals + row * kPanelFeatures + kLanes);
    }
  }
  if (sizes.has_offsets)
    AddOffsets<kRows>(block.factors, block.columns, sizes, first_groups, totals);
  shared_fetcher = fetcher;
}

// Where a dot is one instruction, so many rows have registers for their totals beside their sums. A
// group is then straight code without stores, whose end overlaps the start of the next.
inline constexpr int kHeldRows = kHasByteDotInstruction ? kTileRows / 2 : 0;

// AddBlock for all or half of a tile's `tile_rows`, in groups of kGroup columns, with codes of
// kBits.
template <class Dot, int kRows, int kGroup, int kBits>
TANDEM_KEEP_SUMS_IN_REGISTERS HWY_NOINLINE void AddBlockToHeldRows(
    const UnpackedBlock& block, GroupSizes sizes, const typename Dot::Input* in,
    const InputGroup* groups, int tile_rows, PanelFetcher& shared_fetcher,
    float* HWY_RESTRICT totals) {
  PanelFetcher fetcher = shared_fetcher;
  Vector held[2 * kRows];
  TANDEM_UNROLL
  for (int i = 0; i < 2 * kRows; ++i) held[i] = Widen(totals + i * kLanes);
  const CodeReader<kBits> reader;
  const std::byte* codes = block.codes;
  const int group_count = block.columns / kGroup;
  for (int group = 0; group < group_count; ++group) {
    fetcher.Advance(tile_rows == kRows ? kGroup : kGroup / 2);
    const InputGroup* inputs = groups + group * tile_rows;
    IntegerSum sums[2 * kRows];
    TANDEM_UNROLL
    for (int i = 0; i < 2 * kRows; ++i) sums[i] = Dot::Start(inputs[i / 2].start);
    TANDEM_UNROLL
    for (int quad = 0; quad < kGroup / 4; ++quad) {
      const Quads weights[2] = {reader.Read(codes, quad, 0), reader.Read(codes, quad, 1)};
      TANDEM_UNROLL
      for (int i = 0; i < 2 * kRows; ++i) {
        sums[i] = Dot::Add(weights[i % 2], in + i / 2 * kLeastGroup + quad % 4 * 4, sums[i]);
      }
      if (quad % 4 == 3) in += tile_rows * kLeastGroup;
    }
    codes += reader.kRunBytes * kGroup / kMatrixBlock;
    const float* scales = block.factors.scales[group >> sizes.shift];
    TANDEM_UNROLL
    for (int i = 0; i < 2 * kRows; ++i) {
      held[i] = AddGroup<Dot>(sums[i], inputs[i / 2], Widen(scales + i % 2 * kLanes), held[i]);
    }
  }
  if (sizes.has_offsets) {
    AddOffsets<kRows>(block.factors, block.columns, sizes, groups, tile_rows, held);
  }
  TANDEM_UNROLL
  for (int i = 0; i < 2 * kRows; ++i) hn::Store(held[i], kFloats, totals + i * kLanes);
  shared_fetcher = fetcher;
}

template <class Dot, int kRows>
HWY_INLINE void AddBlockInHalves(const UnpackedBlock& block, GroupSizes sizes,
                                 const typename Dot::Input* in, const InputGroup* groups,
                                 PanelFetcher& fetcher, float* totals) {
  constexpr int kFirst = kRows <= kHeldRows ? kRows : kRows / 2;
  const auto add = [&]<int kGroup, int kBits = 8>() HWY_ATTR {
    AddBlockToHeldRows<Dot, kFirst, kGroup, kBits>(block, sizes, in, groups, kRows, fetcher,
                                                   totals);
    if constexpr (kFirst < kRows) {
      AddBlockToHeldRows<Dot, kRows - kFirst, kGroup, kBits>(
          block, sizes, in + kFirst * kLeastGroup, groups + kFirst, kRows, fetcher,
          totals + kFirst * kPanelFeatures);
    }
  };
  if (block.bits == 4) return add.template operator()<32, 4>();
  if (sizes.columns == 16) return add.template operator()<16>();
  if (sizes.columns == 32) return add.template operator()<32>();
  add.template operator()<64>();
}

template <class Dot, int kRows = kTileRows>
HWY_INLINE void AddBlockOfTile(RoundedInputs<Dot> kind, const PackedMatrix& weights,
                               const UnpackedBlock& block, int first_column,
                               const typename Dot::Input* in, int rows, PanelFetcher& fetcher,
                               float* totals) {
  if constexpr (kRows > 2) {
    if (rows < kRows) {
      return AddBlockOfTile<Dot, std::min(kRows - 1, kShortTileRows)>(
          kind, weights, block, first_column, in, rows, fetcher, totals);
    }
  }
  const GroupSizes sizes(weights.shape());
  const InputGroup* groups = kind.Groups(in, weights) + first_column / sizes.columns * kRows;
  in += first_column * kRows;
  if constexpr (kHeldRows > 0) {
    AddBlockInHalves<Dot, kRows>(block, sizes, in, groups, fetcher, totals);
  } else {
    AddBlock<Dot, kRows>(block, sizes, in, groups, fetcher, totals);
  }
}

}  // namespace tandem::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#undef TANDEM_KEEP_SUMS_IN_REGISTERS

#endif
