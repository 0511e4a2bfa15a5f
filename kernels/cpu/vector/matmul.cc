#include "kernels/cpu/matmul.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "kernels/cpu/vector/matmul_integer-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::cpu::HWY_NAMESPACE {
namespace {

template <class Arithmetic>
constexpr bool kIsScaled = Arithmetic::kScaleBytes > 0;
template <ReadsBlocks Arithmetic>
constexpr bool kIsScaled<Arithmetic> = true;

// A task of several rows covers one RowBlock of features.
template <class Arithmetic>
constexpr int kTaskPanels = RowBlock(kIsScaled<Arithmetic>) / (2 * kLanes);
// How many panels a lone row reads side by side. Eight-lane vectors have too few registers for more
// than two panels' scales.
template <class Arithmetic>
constexpr int kLoneRowPanels =
    kReadsOneStream<Arithmetic> ? 1 : (kLanes == 8 && kIsScaled<Arithmetic> ? 2 : 4);
// The inputs of one task should stay in the L2 cache while the panels stream past.
constexpr size_t kRowBlockBytes = 256 << 10;
// How many bytes ahead a lone row fetches, in each of several panels or in its only one.
constexpr size_t kStreamsAhead = 1024;
constexpr size_t kOneStreamAhead = 4096;
// And how many at least the first of a block's tiles does, in one stream.
constexpr size_t kFirstTileAhead = 16 << 10;

template <class Arithmetic, int kPanels = kLoneRowPanels<Arithmetic>>
void MultiplyLoneRow(const MatMulArgs& args, const typename Arithmetic::Input* in, const Tile& tile,
                     int panel, int end_panel) {
  constexpr Lookahead kAhead = {
      .distance = kReadsOneStream<Arithmetic> ? kOneStreamAhead : kStreamsAhead,
      .gap = kLineBytes,
      .slowness = 1};
  for (; panel + kPanels <= end_panel; panel += kPanels) {
    MultiplyTile<1, kPanels>(Arithmetic(), args, in, tile, panel, kAhead);
  }
  if constexpr (kPanels > 1)
    MultiplyLoneRow<Arithmetic, kPanels - 1>(args, in, tile, panel, end_panel);
}

template <class Arithmetic, int kRows = kTileRows>
HWY_INLINE void MultiplyAnyTile(const MatMulArgs& args, const typename Arithmetic::Input* in,
                                const Tile& tile, int panel, Lookahead lookahead) {
  if constexpr (kRows > 1) {
    if (tile.rows.size() < kRows) {
      return MultiplyAnyTile<Arithmetic, std::min(kRows - 1, kShortTileRows)>(args, in, tile, panel,
                                                                              lookahead);
    }
  }
  MultiplyTile<kRows, 1>(Arithmetic(), args, in, tile, panel, lookahead);
}

// Multiplies a block of tiles, whose inputs start at `packed`, by the task's panels.
template <class Arithmetic>
  requires(!ReadsBlocks<Arithmetic>)
void RunTask(const MatMulArgs& args, const typename Arithmetic::Input* packed,
             std::span<const Tile> tiles, int first_panel, int end_panel) {
  // On every target, so that the bias and the activation see the same setting everywhere.
  std::optional<FlushSubnormals> flush;
  if (std::is_same_v<Arithmetic, PairedBFloat16>) flush.emplace();
  if (tiles[0].rows.size() == 1) {
    return MultiplyLoneRow<Arithmetic>(args, packed, tiles[0], first_panel, end_panel);
  }
  const size_t panel_bytes = args.weights.panel_bytes();
  const size_t tile_inputs = TileInputs(Arithmetic(), args.weights);
  const size_t streams =
      kReadsOneStream<Arithmetic> ? 1 : hwy::DivCeil(Arithmetic::kStepBytes, kLineBytes);
  const size_t stream_bytes = panel_bytes / streams;
  const size_t gap = kReadsOneStream<Arithmetic> ? kLineBytes / tiles.size() : stream_bytes;
  // One stream keeps only so far ahead that the first tile never catches up with it. A whole panel
  // would crowd the caches.
  const size_t lead = kReadsOneStream<Arithmetic>
                          ? panel_bytes - panel_bytes / tiles.size() + kFirstTileAhead
                          : panel_bytes;
  for (int panel = first_panel; panel < end_panel; ++panel) {
    for (size_t i = 0; i < tiles.size(); ++i) {
      // The tiles share the fetching of a panel's bytes, so memory works for as long as they do.
      const Lookahead share = {lead + stream_bytes * i / tiles.size(), gap, streams * tiles.size()};
      PrefetchOutputs(args, tiles[i], panel);
      MultiplyAnyTile<Arithmetic>(args, packed + i * tile_inputs, tiles[i], panel, share);
    }
  }
}

template <ReadsBlocks Arithmetic>
void RunTask(const MatMulArgs& args, const typename Arithmetic::Input* packed,
             std::span<const Tile> tiles, int first_panel, int end_panel) {
  MultiplyBlocks(Arithmetic(), args, packed, tiles, first_panel, end_panel);
}

// The last two tiles share their rows evenly, since one of very few rows is slow.
int NextTileRows(int rows_left) {
  if (rows_left <= kShortTileRows) return rows_left;
  return rows_left == kTileRows || rows_left > 2 * kShortTileRows ? kTileRows : (rows_left + 1) / 2;
}

// Cuts each matrix's rows into tiles, and those into even blocks of at most `most_tiles`.
void CutIntoBlocks(const RowGroups& groups, size_t most_tiles, MatMulScratch& scratch) {
  std::vector<Tile>& tiles = scratch.tiles;
  tiles.clear();
  tiles.reserve(groups.order.size());  // The blocks point into it.
  scratch.blocks.clear();
  for (int matrix = 0, at = 0; matrix < groups.ends.size(); ++matrix) {
    const size_t first = tiles.size();
    for (; at < groups.ends[matrix]; at += tiles.back().rows.size()) {
      tiles.push_back({matrix, groups.order.subspan(at, NextTileRows(groups.ends[matrix] - at))});
    }
    const size_t count = tiles.size() - first;
    const size_t blocks = hwy::DivCeil(count, most_tiles);
    for (size_t block = 0; block < blocks; ++block) {
      scratch.blocks.emplace_back(tiles.data() + first + count * block / blocks,
                                  tiles.data() + first + count * (block + 1) / blocks);
    }
  }
}

template <class Arithmetic>
void Multiply(const MatMulArgs& args, MatMulScratch& scratch, ThreadPool& pool) {
  using Input = typename Arithmetic::Input;
  const size_t tile_inputs = TileInputs(Arithmetic(), args.weights);
  size_t most_tiles = std::max<size_t>(4, kRowBlockBytes / (tile_inputs * sizeof(Input)));
  if (ReadsBlocks<Arithmetic>) most_tiles = std::min(most_tiles, kMostIntegerTiles);
  CutIntoBlocks(args.groups, most_tiles, scratch);
  const size_t floats = scratch.tiles.size() * tile_inputs * sizeof(Input) / sizeof(float);
  if (scratch.packed.size() < floats) scratch.packed.resize(floats);
  auto* packed = reinterpret_cast<Input*>(scratch.packed.data());
  // Rounding a tile to integers is worth a task of its own.
  pool.RunGrouped(scratch.tiles.size(), ReadsBlocks<Arithmetic> ? 1 : 2, [&](int tile) HWY_ATTR {
    PackTile(Arithmetic(), args, scratch.tiles[tile], packed + tile * tile_inputs);
  });

  const int panels = args.weights.panels();
  int parts = panels / kTaskPanels<Arithmetic>;
  if (scratch.tiles.size() == args.groups.order.size()) {  // Every row is alone.
    const int fewest = hwy::DivCeil(panels, kLoneRowPanels<Arithmetic>);
    parts = std::min<int>(panels, hwy::RoundUpTo(fewest, pool.threads()));
  }
  pool.Run(scratch.blocks.size() * parts, [&](int task) HWY_ATTR {
    const std::span<const Tile> block = scratch.blocks[task / parts];
    const int64_t part = task % parts;
    RunTask<Arithmetic>(args, packed + (block.data() - scratch.tiles.data()) * tile_inputs, block,
                        panels * part / parts, panels * (part + 1) / parts);
  });
}

void MultiplyIntegerLevels(const MatMulArgs& args, MatMulScratch& scratch, ThreadPool& pool) {
  if (args.precision == Precision::kFloat32) return Multiply<UnroundedInputs>(args, scratch, pool);
  if (AreNibbles(args.weights.shape().type)) {
    return Multiply<RoundedInputs<NibbleDot>>(args, scratch, pool);
  }
  Multiply<RoundedInputs<ByteDot>>(args, scratch, pool);
}

}  // namespace

void MatMulForTarget(const MatMulArgs& args, MatMulScratch& scratch, ThreadPool& pool) {
  switch (args.weights.shape().type) {
    case DType::kFloat32:
      return Multiply<Widened<PlainFormat<float>>>(args, scratch, pool);
    case DType::kFloat16:
      return Multiply<Widened<PlainFormat<hwy::float16_t>>>(args, scratch, pool);
    case DType::kBFloat16:
      if (args.precision == Precision::kBFloat16) {
        return Multiply<PairedBFloat16>(args, scratch, pool);
      }
      return Multiply<Widened<PlainFormat<hwy::bfloat16_t>>>(args, scratch, pool);
    case DType::kFloat8:
      return Multiply<Widened<Float8Format>>(args, scratch, pool);
    case DType::kMxFloat4:
      return Multiply<Widened<Float4Format>>(args, scratch, pool);
    default:
      return MultiplyIntegerLevels(args, scratch, pool);
  }
}

int LanesOfTarget() { return kLanes; }
int64_t ThisTarget() { return HWY_TARGET; }

}  // namespace tandem::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::cpu {

HWY_EXPORT(MatMulForTarget);
HWY_EXPORT(LanesOfTarget);
HWY_EXPORT(ThisTarget);

void MatMul(const MatMulArgs& args, MatMulScratch& scratch, ThreadPool& pool) {
  MatMulArgs grouped = args;
  if (args.groups.ends.empty()) {
    // Each block of each row is taken as a row of its own.
    const MatrixShape& shape = args.weights.shape();
    const int rows = args.in.rows;
    grouped.in = {args.in.data, rows * shape.count, shape.columns};
    grouped.out = {args.out.data, rows * shape.count, shape.outputs()};
    scratch.order.clear();
    scratch.ends.clear();
    for (int matrix = 0; matrix < shape.count; ++matrix) {
      for (int row = 0; row < rows; ++row) scratch.order.push_back(row * shape.count + matrix);
      scratch.ends.push_back(scratch.order.size());
    }
    grouped.groups = {scratch.order, scratch.ends};
  }
  HWY_DYNAMIC_DISPATCH(MatMulForTarget)(grouped, scratch, pool);
}

int VectorLanes() { return HWY_DYNAMIC_DISPATCH(LanesOfTarget)(); }

int64_t DispatchedTarget() { return HWY_DYNAMIC_DISPATCH(ThisTarget)(); }

}  // namespace tandem::cpu
#endif
