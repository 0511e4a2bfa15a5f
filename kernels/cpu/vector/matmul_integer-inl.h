// Products of weights with integer levels. Highway includes this for each target.
#if defined(TANDEM_KERNELS_CPU_MATMUL_INTEGER_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TANDEM_KERNELS_CPU_MATMUL_INTEGER_INL_H_
#undef TANDEM_KERNELS_CPU_MATMUL_INTEGER_INL_H_
#else
#define TANDEM_KERNELS_CPU_MATMUL_INTEGER_INL_H_
#endif

#include <algorithm>
#include <atomic>
#include <span>
#include <type_traits>

#include "kernels/cpu/vector/matmul_groups-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::cpu::HWY_NAMESPACE {

// The arithmetics of this file.
template <class Arithmetic>
concept ReadsBlocks = Arithmetic::kReadsBlocks;

// The tiles that share one unpacking of the weights. Their totals stay in the L1 cache.
inline constexpr size_t kMostIntegerTiles = 12;

// The arithmetic of float32 precision. It widens each weight first, so a matrix gives the very bits
// of its float32 twin.
struct UnroundedInputs {
  static constexpr bool kReadsBlocks = true;
  using Input = float;

  static HWY_INLINE void Pack(Vector values, Input* to) { hn::Store(values, kFloats, to); }
};

inline HWY_NOINLINE void AddBlockOfTile(UnroundedInputs /*kind*/, const PackedMatrix& weights,
                                        const UnpackedBlock& block, int first_column,
                                        const float* in, int rows, PanelFetcher& fetcher,
                                        float* totals) {
  const MatrixShape& shape = weights.shape();
  const Vector zero = Splat(ZeroOf(shape.type));
  const bool has_offsets = HasOffsets(shape.type);
  for (int first = 0; first < block.columns; first += kLeastGroup) {
    fetcher.Advance(kLeastGroup);
    const int group = first / shape.scale_columns;
    Vector widened[kLeastGroup][2];
    for (int i = 0; i < 2 * kLeastGroup; ++i) {
      const int column = first + i / 2;
      const int lane = i % 2 * kLanes;
      const Quads quads = hn::LoadU(kWords, block.quads() + column / 4 * kPanelFeatures + lane);
      const Quads byte = hn::And(hn::ShiftRightSame(quads, column % 4 * 8), hn::Set(kWords, 0xFF));
      const Vector level = hn::Sub(hn::ConvertTo(kFloats, hn::BitCast(kIntegers, byte)), zero);
      Vector& weight = widened[i / 2][i % 2];
      weight = hn::Mul(level, Widen(block.factors.scales[group] + lane));
      if (has_offsets) weight = hn::Add(weight, Widen(block.factors.offsets[group] + lane));
    }
    const int column = first_column + first;
    const float* x = in + column / kMatrixBlock * kTileRows * kMatrixBlock + column % kMatrixBlock;
    for (int row = 0; row < rows; ++row, x += kMatrixBlock) {
      float* total = totals + row * kPanelFeatures;
      Vector sums[2] = {Widen(total), Widen(total + kLanes)};
      TANDEM_UNROLL
      for (int i = 0; i < 2 * kLeastGroup; ++i) {
        sums[i % 2] = hn::MulAdd(Splat(x[i / 2]), widened[i / 2][i % 2], sums[i % 2]);
      }
      hn::Store(sums[0], kFloats, total);
      hn::Store(sums[1], kFloats, total + kLanes);
    }
  }
}

// Multiplies tiles, whose inputs start at `packed`, by one panel.
template <class Arithmetic>
void MultiplyUnpacked(Arithmetic kind, const MatMulArgs& args,
                      const typename Arithmetic::Input* packed, std::span<const Tile> tiles,
                      int panel_index) {
  const PackedMatrix& weights = args.weights;
  const std::byte* panel = weights.panel(tiles[0].matrix, panel_index);
  const size_t tile_inputs = TileInputs(kind, weights);
  const DType type = weights.shape().type;
  // AddBlockToHeldRows splits nibbles as it goes, on ports that its products leave idle.
  const bool takes_nibbles = kHeldRows > 0 && !std::is_same_v<Arithmetic, UnroundedInputs>;
  const bool widens = TraitsOf(type).bits < 8 && !(takes_nibbles && AreNibbles(type));
  const size_t readers = tiles.size() + (widens ? 1 : 0);
  PanelFetcher fetcher(panel, weights.panel_bytes(), readers * weights.padded_columns());
  HWY_ALIGN float totals[kMostIntegerTiles][kTileRows * kPanelFeatures];
  for (size_t i = 0; i < tiles.size(); ++i) {
    std::fill_n(totals[i], tiles[i].rows.size() * kPanelFeatures, 0.0F);
  }
  UnpackedBlock unpacked;
  for (int block = 0; block < weights.blocks(); ++block) {
    unpacked.Open(weights, panel, block);
    if (widens) unpacked.WidenCodes(type, fetcher);
    for (size_t i = 0; i < tiles.size(); ++i) {
      if (block + 1 == weights.blocks()) PrefetchOutputs(args, tiles[i], panel_index);
      AddBlockOfTile(kind, weights, unpacked, block * kBlockColumns, packed + i * tile_inputs,
                     tiles[i].rows.size(), fetcher, totals[i]);
    }
  }
  for (size_t i = 0; i < tiles.size(); ++i) StoreTile(args, tiles[i], panel_index, totals[i]);
}

// In bytes. With half as many, a core gets a tenth less of the bandwidth.
inline constexpr size_t kLoneRowLookahead = 8192;

// The fence keeps the compiler from gathering fetches into bursts. With those of 16 lines, a Zen 5
// reads a tenth slower.
HWY_INLINE void FetchAhead(const std::byte* from) {
  __builtin_prefetch(from + kLoneRowLookahead);
  std::atomic_signal_fence(std::memory_order_acq_rel);
}

// Multiplies kQuads of a run's eight quads, and meanwhile fetches as much of the weights to come.
template <class Dot, int kQuads, class Reader>
HWY_INLINE void AddQuads(const Reader& reader, const std::byte* run, int first,
                         const typename Dot::Input* in, IntegerSum (&sums)[2]) {
  constexpr size_t kDotBytes = Reader::kRunBytes / 16;
  TANDEM_UNROLL
  for (int i = 0; i < 2 * kQuads; ++i) {
    const int quad = first + i / 2;
    const size_t at = (2 * first + i) * kDotBytes;
    if (at % kLineBytes < kDotBytes) FetchAhead(run + at);
    sums[i % 2] = Dot::Add(reader.Read(run, quad, i % 2), in + 4 * quad, sums[i % 2]);
  }
}

// A lone row's time is that of the memory, so it takes codes straight from the panel. Its inputs
// are in groups of kGroup columns, or with codes of a byte in multiples of that.
template <class Dot, int kGroup, class Reader>
HWY_NOINLINE void MultiplyLoneRowByCodes(const MatMulArgs& args, const typename Dot::Input* in,
                                         const Tile& tile, int panel_index) {
  constexpr int kQuads = kGroup / 4;
  const PackedMatrix& weights = args.weights;
  const Reader reader(weights.shape().type);
  const GroupSizes sizes(weights.shape());
  const int runs = Reader::kBits == 8 ? sizes.columns / kMatrixBlock : 1;
  const std::byte* panel = weights.panel(tile.matrix, panel_index);
  const InputGroup* groups = RoundedInputs<Dot>::Groups(in, weights);
  HWY_ALIGN float totals[kPanelFeatures] = {};
  BlockFactors factors;

  for (int block = 0; block < weights.blocks(); ++block) {
    const BlockLayout& layout = weights.block_layout(block);
    const std::byte* start = panel + weights.block_start(block);
    for (size_t at = 0; at < layout.codes; at += kLineBytes) FetchAhead(start + at);
    ReadFactors(weights, panel, block, factors);
    int group = 0;
    for (const std::byte* step = start + layout.codes; step < start + layout.bytes;
         step += runs * Reader::kRunBytes, in += runs * kMatrixBlock) {
      TANDEM_UNROLL
      for (int first = 0; first < kMatrixBlock / 4; first += kQuads, ++group) {
        const InputGroup inputs = groups[group];
        IntegerSum sums[2] = {Dot::Start(inputs.start), Dot::Start(inputs.start)};
        for (int run = 0; run < runs; ++run) {
          AddQuads<Dot, kQuads>(reader, step + run * Reader::kRunBytes, first,
                                in + run * kMatrixBlock, sums);
        }
        const float* scales = factors.scales[group >> sizes.shift];
        AddGroup<Dot>(sums[0], inputs, Widen(scales), totals);
        AddGroup<Dot>(sums[1], inputs, Widen(scales + kLanes), totals + kLanes);
      }
    }
    if (sizes.has_offsets) AddOffsets<1>(factors, layout.columns, sizes, groups, totals);
    groups += group;
  }
  StoreTile(args, tile, panel_index, totals);
}

template <class Dot>
using LoneRowKernel = void (*)(const MatMulArgs&, const typename Dot::Input*, const Tile&, int);

// There is one for each width of codes and of groups that the types have.
template <class Dot>
LoneRowKernel<Dot> LoneRowKernelFor(const MatrixShape& shape) {
  if constexpr (std::is_same_v<Dot, NibbleDot>) {
    if (AreNibbles(shape.type)) return MultiplyLoneRowByCodes<Dot, 32, CodeReader<4>>;
  }
  if constexpr (std::is_same_v<Dot, ByteDot>) {
    const int bits = TraitsOf(shape.type).bits;
    const int group = InputGroupColumns(shape);
    if (bits == 4 && group == 16) return MultiplyLoneRowByCodes<Dot, 16, CodeReader<4, true>>;
    if (bits == 4) return MultiplyLoneRowByCodes<Dot, 32, CodeReader<4, true>>;
    if (bits == 5) return MultiplyLoneRowByCodes<Dot, 32, CodeReader<5>>;
    if (bits == 6 && group == 16) return MultiplyLoneRowByCodes<Dot, 16, CodeReader<6>>;
    if (bits == 8) return MultiplyLoneRowByCodes<Dot, 32, CodeReader<8>>;
  }
  HWY_ABORT("no kernel multiplies %s in groups of %d", NameOf(shape.type), shape.scale_columns);
}

// These two multiply tiles of one matrix, whose inputs start at `packed`, by a range of its panels.
template <class Dot>
void MultiplyBlocks(RoundedInputs<Dot> kind, const MatMulArgs& args,
                    const typename Dot::Input* packed, std::span<const Tile> tiles, int panel,
                    int end_panel) {
  if (tiles[0].rows.size() > 1) {
    for (; panel < end_panel; ++panel) MultiplyUnpacked(kind, args, packed, tiles, panel);
    return;
  }
  const LoneRowKernel<Dot> multiply = LoneRowKernelFor<Dot>(args.weights.shape());
  for (; panel < end_panel; ++panel) multiply(args, packed, tiles[0], panel);
}

inline void MultiplyBlocks(UnroundedInputs kind, const MatMulArgs& args, const float* packed,
                           std::span<const Tile> tiles, int panel, int end_panel) {
  for (; panel < end_panel; ++panel) MultiplyUnpacked(kind, args, packed, tiles, panel);
}

}  // namespace tandem::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
