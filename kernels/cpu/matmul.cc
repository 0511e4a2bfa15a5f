#include "kernels/cpu/matmul.h"

#include <algorithm>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/matmul.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/matmul_arithmetic-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::cpu::HWY_NAMESPACE {
namespace {

// A tile is up to kTileRows rows times one panel, held in registers. Its inputs are packed as
// [columns / kMatrixBlock, kTileRows, kMatrixBlock], so each lies at a constant offset.
using Tile = MatMulScratch::Tile;
constexpr int kTileRows = kRegisters >= 32 ? 8 : 6;
// A task covers one RowBlock of features.
template <class Arithmetic>
constexpr int kTaskPanels = RowBlock(Arithmetic::kScaleBytes > 0) / (2 * kLanes);
// One panel of narrow vectors has too few independent sums for a lone row to keep up with memory.
template <class Arithmetic>
constexpr int kLoneRowPanels = std::min(kTaskPanels<Arithmetic>, kLanes > 4 ? 2 : 4);
// The inputs of one task should stay in the L2 cache while the panels stream past.
constexpr size_t kRowBlockBytes = 256 << 10;
constexpr size_t kStreamAheadBytes = 2048;

// The weights that a tile fetches for later use while it computes.
struct Lookahead {
  size_t distance;  // From the start of the tile's panel.
  size_t sharers;   // It moves on this many times slower than the tile.
};

// bound * tanh(x / bound), by its series where the exponential would cancel.
HWY_INLINE Vector Bounded(Vector x, float bound) {
  if (bound == 0) return x;
  const Vector t = hn::Div(x, Splat(bound));
  const Vector square = hn::Mul(t, t);
  const Vector series =
      hn::MulAdd(square, hn::MulAdd(square, Splat(2.0F / 15), Splat(-1.0F / 3)), Splat(1));
  const Vector grown = Exp(hn::Add(t, t));
  const Vector tanh = hn::Div(hn::Sub(grown, Splat(1)), hn::Add(grown, Splat(1)));
  return hn::IfThenElse(hn::Lt(square, Splat(0.01F)), hn::Mul(x, series),
                        hn::Mul(tanh, Splat(bound)));
}

HWY_INLINE Vector Activate(const Activation& activation, Vector gate, Vector value) {
  if (activation.limit > 0) {
    gate = hn::Min(gate, Splat(activation.limit));
    value = hn::Clamp(value, Splat(-activation.limit), Splat(activation.limit));
  }
  const Vector opened =
      hn::Div(Bounded(gate, activation.gate_bound), hn::Add(Splat(1), Exp(hn::Neg(gate))));
  return hn::Mul(opened, Bounded(value, activation.value_bound));
}

HWY_INLINE void StorePanel(const MatMulArgs& args, int row, int panel, Vector first,
                           Vector second) {
  const MatrixShape& shape = args.weights.shape();
  const int feature = panel * (shape.gated ? kLanes : 2 * kLanes);
  const int count = shape.outputs() - feature;
  if (args.bias.data != nullptr) {
    const float* bias = args.bias.data + feature;
    first = hn::Add(first, LoadUpTo(bias, count));
    second = hn::Add(second, shape.gated ? LoadUpTo(bias + shape.outputs(), count)
                                         : LoadUpTo(bias + kLanes, count - kLanes));
  }
  float* out = args.out.row(row) + feature;
  if (shape.gated) {
    StoreUpTo(Activate(shape.activation, first, second), out, count);
  } else {
    StoreUpTo(first, out, count);
    StoreUpTo(second, out + kLanes, count - kLanes);
  }
}

// Kept out of line so that its constants take no registers from the loop that feeds it.
HWY_NOINLINE void StoreTile(const MatMulArgs& args, const Tile& tile, int panel,
                            const float* sums) {
  for (const int row : tile.rows) {
    StorePanel(args, row, panel, Widen(sums), Widen(sums + kLanes));
    sums += 2 * kLanes;
  }
}

template <size_t kBytes>
HWY_INLINE void Prefetch(const std::byte* from) {
  TANDEM_UNROLL
  for (size_t line = 0; line < kBytes; line += 64) __builtin_prefetch(from + line, 0, 2);
}

template <class Arithmetic, int kRows, int kPanels>
HWY_NOINLINE void MultiplyTile(const MatMulArgs& args, const typename Arithmetic::Input* in,
                               const Tile& tile, int first_panel, Lookahead lookahead) {
  Vector sums[kPanels][kRows][2];
  TANDEM_UNROLL
  for (int i = 0; i < kPanels * kRows; ++i) {
    sums[i / kRows][i % kRows][0] = sums[i / kRows][i % kRows][1] = hn::Zero(kFloats);
  }
  Vector scales[kPanels][2] = {};
  const int blocks_per_scale = args.weights.shape().scale_columns / kMatrixBlock;
  int scaled_blocks = 0;  // Those that are left to the current scales.
  const size_t panel_bytes = args.weights.panel_bytes();
  const std::byte* step = args.weights.panel(tile.matrix, first_panel);
  const std::byte* ahead = step + lookahead.distance;
  const size_t stride = hwy::DivCeil(Arithmetic::kStepBytes, lookahead.sharers);
  const size_t scale_stride = hwy::DivCeil(Arithmetic::kScaleBytes, lookahead.sharers);
  for (const std::byte* end = step + panel_bytes; step < end; in += kTileRows * kMatrixBlock) {
    if constexpr (Arithmetic::kScaleBytes > 0) {
      if (scaled_blocks-- == 0) {
        TANDEM_UNROLL
        for (int panel = 0; panel < kPanels; ++panel) {
          Prefetch<Arithmetic::kScaleBytes>(ahead + panel * panel_bytes);
          scales[panel][0] = Arithmetic::Scale(step + panel * panel_bytes, 0);
          scales[panel][1] = Arithmetic::Scale(step + panel * panel_bytes, 1);
        }
        step += Arithmetic::kScaleBytes;
        ahead += scale_stride;
        scaled_blocks = blocks_per_scale - 1;
      }
    }
#pragma GCC unroll 1
    for (int column = 0; column < kMatrixBlock; column += Arithmetic::kStepColumns) {
      TANDEM_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        Prefetch<Arithmetic::kStepBytes>(ahead + panel * panel_bytes);
        Arithmetic::Step(in + column, step + panel * panel_bytes, scales[panel], sums[panel]);
      }
      step += Arithmetic::kStepBytes;
      ahead += stride;
    }
  }
  HWY_ALIGN float stored[kPanels][kRows * 2 * kLanes];
  TANDEM_UNROLL
  for (int i = 0; i < kPanels * kRows * 2; ++i) {
    hn::Store(sums[i / (2 * kRows)][i / 2 % kRows][i % 2], kFloats,
              stored[i / (2 * kRows)] + i % (2 * kRows) * kLanes);
  }
  for (int panel = 0; panel < kPanels; ++panel) {
    StoreTile(args, tile, first_panel + panel, stored[panel]);
  }
}

template <class Arithmetic, int kRows = kTileRows>
HWY_INLINE void MultiplyAnyTile(const MatMulArgs& args, const typename Arithmetic::Input* in,
                                const Tile& tile, int panel, Lookahead lookahead) {
  if constexpr (kRows > 1) {
    if (tile.rows.size() < kRows) {
      return MultiplyAnyTile<Arithmetic, kRows - 1>(args, in, tile, panel, lookahead);
    }
  }
  MultiplyTile<Arithmetic, kRows, 1>(args, in, tile, panel, lookahead);
}

template <class Arithmetic>
void PackTile(const MatMulArgs& args, const Tile& tile, typename Arithmetic::Input* to) {
  for (const int row : tile.rows) {
    const float* from = args.in.row(row / args.groups.fan_out);
    for (int column = 0; column < args.weights.padded_columns(); column += kLanes) {
      Arithmetic::Pack(
          LoadUpTo(from + column, args.in.columns - column),
          to + column / kMatrixBlock * kTileRows * kMatrixBlock + column % kMatrixBlock);
    }
    to += kMatrixBlock;
  }
}

// Multiplies a block of tiles, whose inputs start at `packed`, by the task's panels.
template <class Arithmetic>
void RunTask(const MatMulArgs& args, const typename Arithmetic::Input* packed,
             std::span<const Tile> tiles, int first_panel) {
  constexpr Lookahead kStream = {kStreamAheadBytes, 1};
  const int end_panel = first_panel + kTaskPanels<Arithmetic>;
  if (tiles[0].rows.size() == 1) {
    constexpr int kPanels = kLoneRowPanels<Arithmetic>;
    for (int panel = first_panel; panel < end_panel; panel += kPanels) {
      MultiplyTile<Arithmetic, 1, kPanels>(args, packed, tiles[0], panel, kStream);
    }
    return;
  }
  const size_t panel_bytes = args.weights.panel_bytes();
  const size_t tile_inputs = static_cast<size_t>(kTileRows) * args.weights.padded_columns();
  for (int panel = first_panel; panel < end_panel; ++panel) {
    for (size_t i = 0; i < tiles.size(); ++i) {
      // The tiles share the fetching of the next panel, so memory works for as long as they do.
      const Lookahead share = {panel_bytes + panel_bytes * i / tiles.size(), tiles.size()};
      MultiplyAnyTile<Arithmetic>(args, packed + i * tile_inputs, tiles[i], panel,
                                  tiles.size() == 1 ? kStream : share);
    }
  }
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
      tiles.push_back(
          {matrix, groups.order.subspan(at, std::min(kTileRows, groups.ends[matrix] - at))});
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
  const size_t tile_inputs = static_cast<size_t>(kTileRows) * args.weights.padded_columns();
  CutIntoBlocks(args.groups, std::max<size_t>(4, kRowBlockBytes / (tile_inputs * sizeof(Input))),
                scratch);
  const size_t floats = scratch.tiles.size() * tile_inputs * sizeof(Input) / sizeof(float);
  if (scratch.packed.size() < floats) scratch.packed.resize(floats);
  auto* packed = reinterpret_cast<Input*>(scratch.packed.data());
  pool.RunGrouped(scratch.tiles.size(), 2, [&](int tile) HWY_ATTR {
    PackTile<Arithmetic>(args, scratch.tiles[tile], packed + tile * tile_inputs);
  });

  const int feature_blocks = args.weights.panels() / kTaskPanels<Arithmetic>;
  pool.Run(scratch.blocks.size() * feature_blocks, [&](int task) HWY_ATTR {
    const std::span<const Tile> block = scratch.blocks[task / feature_blocks];
    RunTask<Arithmetic>(args, packed + (block.data() - scratch.tiles.data()) * tile_inputs, block,
                        task % feature_blocks * kTaskPanels<Arithmetic>);
  });
}

}  // namespace

void MatMulForTarget(const MatMulArgs& args, MatMulScratch& scratch, ThreadPool& pool) {
  switch (args.weights.shape().type) {
    case DType::kFloat32:
      return Multiply<Widened<PlainFormat<float>>>(args, scratch, pool);
    case DType::kFloat16:
      return Multiply<Widened<PlainFormat<hwy::float16_t>>>(args, scratch, pool);
    case DType::kBFloat16:
#if HWY_NATIVE_DOT_BF16 && HWY_ARCH_X86
      if (args.precision == Precision::kBFloat16) {
        return Multiply<PairedBFloat16>(args, scratch, pool);
      }
#endif
      return Multiply<Widened<PlainFormat<hwy::bfloat16_t>>>(args, scratch, pool);
    case DType::kFloat8:
      return Multiply<Widened<Float8Format>>(args, scratch, pool);
    case DType::kMxFloat4:
      return Multiply<Widened<Float4Format>>(args, scratch, pool);
  }
}

int LanesOfTarget() { return kLanes; }
const char* NameOfTarget() { return hwy::TargetName(HWY_TARGET); }

}  // namespace tandem::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::cpu {

HWY_EXPORT(MatMulForTarget);
HWY_EXPORT(LanesOfTarget);
HWY_EXPORT(NameOfTarget);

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

const char* TargetName() { return HWY_DYNAMIC_DISPATCH(NameOfTarget)(); }

}  // namespace tandem::cpu
#endif
