#include "kernels/cpu/matmul.h"

#include <algorithm>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/matmul.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::cpu::HWY_NAMESPACE {
namespace {

// A tile is up to kTileRows rows times one panel, held in registers. Its inputs are packed as
// [columns / kMatrixBlock, kTileRows, kMatrixBlock], so each lies at a constant offset.
constexpr int kTileRows = kRegisters >= 32 ? 8 : 6;
// A task covers kMatrixBlock features.
constexpr int kTaskPanels = kMatrixBlock / (2 * kLanes);
// The inputs of one task should stay in the L2 cache while the panels stream past.
constexpr size_t kRowBlockBytes = 256 << 10;
constexpr size_t kStreamAheadBytes = 2048;

// Each arithmetic adds two columns of one panel to the sums of kRows rows.
template <class Weight>
struct WidenedWeights {
  using Input = float;
  static constexpr size_t kStepBytes = 4 * kLanes * sizeof(Weight);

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

  template <int kRows>
  static HWY_INLINE void Step(const Input* in, const std::byte* step, Vector (&sums)[kRows][2]) {
    TANDEM_UNROLL
    for (int column = 0; column < 2; ++column) {
      const Vector first = Column(step, column, 0);
      const Vector second = Column(step, column, 1);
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

#if HWY_NATIVE_DOT_BF16 && HWY_ARCH_X86
// One instruction multiplies two bfloat16 columns, so the inputs are rounded to bfloat16.
struct PairedBFloat16 {
  using Input = hwy::bfloat16_t;
  static constexpr size_t kStepBytes = 4 * kLanes * sizeof(Input);

  template <int kRows>
  static HWY_INLINE void Step(const Input* in, const std::byte* step, Vector (&sums)[kRows][2]) {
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

  static HWY_INLINE void Pack(Vector values, Input* to) {
    const hn::Rebind<Input, Floats> halves;
    hn::Store(hn::DemoteTo(halves, values), halves, to);
  }
};
#endif

// The weights that a tile fetches for later use while it computes.
struct Lookahead {
  size_t distance;  // From the start of the tile's panel.
  size_t stride;    // Per step.
};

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
    const Vector silu = hn::Div(first, hn::Add(Splat(1), Exp(hn::Neg(first))));
    StoreUpTo(hn::Mul(silu, second), out, count);
  } else {
    StoreUpTo(first, out, count);
    StoreUpTo(second, out + kLanes, count - kLanes);
  }
}

// Kept out of line so that its constants take no registers from the loop that feeds it.
HWY_NOINLINE void StoreTile(const MatMulArgs& args, int first_row, int rows, int panel,
                            const float* sums) {
  for (int row = 0; row < rows; ++row, sums += 2 * kLanes) {
    StorePanel(args, first_row + row, panel, Widen(sums), Widen(sums + kLanes));
  }
}

template <class Arithmetic, int kRows, int kPanels>
HWY_NOINLINE void Tile(const MatMulArgs& args, const typename Arithmetic::Input* in, int first_row,
                       int first_panel, Lookahead lookahead) {
  Vector sums[kPanels][kRows][2];
  TANDEM_UNROLL
  for (int i = 0; i < kPanels * kRows; ++i) {
    sums[i / kRows][i % kRows][0] = sums[i / kRows][i % kRows][1] = hn::Zero(kFloats);
  }
  const size_t panel_bytes = args.weights.panel_bytes();
  const std::byte* step = args.weights.panel(first_panel);
  const std::byte* ahead = step + lookahead.distance;
  for (const std::byte* end = step + panel_bytes; step < end; in += kTileRows * kMatrixBlock) {
#pragma GCC unroll 1
    for (int column = 0; column < kMatrixBlock; column += 2) {
      TANDEM_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        TANDEM_UNROLL
        for (size_t line = 0; line < Arithmetic::kStepBytes; line += 64) {
          __builtin_prefetch(ahead + panel * panel_bytes + line, 0, 2);
        }
        Arithmetic::Step(in + column, step + panel * panel_bytes, sums[panel]);
      }
      step += Arithmetic::kStepBytes;
      ahead += lookahead.stride;
    }
  }
  HWY_ALIGN float stored[kPanels][kRows * 2 * kLanes];
  TANDEM_UNROLL
  for (int i = 0; i < kPanels * kRows * 2; ++i) {
    hn::Store(sums[i / (2 * kRows)][i / 2 % kRows][i % 2], kFloats,
              stored[i / (2 * kRows)] + i % (2 * kRows) * kLanes);
  }
  for (int panel = 0; panel < kPanels; ++panel) {
    StoreTile(args, first_row, kRows, first_panel + panel, stored[panel]);
  }
}

template <class Arithmetic, int kRows = kTileRows>
HWY_INLINE void TileOfRows(int rows, const MatMulArgs& args, const typename Arithmetic::Input* in,
                           int first_row, int panel, Lookahead lookahead) {
  if constexpr (kRows > 1) {
    if (rows < kRows) {
      return TileOfRows<Arithmetic, kRows - 1>(rows, args, in, first_row, panel, lookahead);
    }
  }
  Tile<Arithmetic, kRows, 1>(args, in, first_row, panel, lookahead);
}

template <class Arithmetic>
void PackRow(const float* from, int columns, int padded_columns, typename Arithmetic::Input* to) {
  for (int column = 0; column < padded_columns; column += kLanes) {
    Arithmetic::Pack(LoadUpTo(from + column, columns - column),
                     to + column / kMatrixBlock * kTileRows * kMatrixBlock + column % kMatrixBlock);
  }
}

// Multiplies tiles [first_tile, end_tile) by the task's panels.
template <class Arithmetic>
void RunTask(const MatMulArgs& args, const typename Arithmetic::Input* packed, int first_tile,
             int end_tile, int first_panel) {
  constexpr Lookahead kStream = {kStreamAheadBytes, Arithmetic::kStepBytes};
  if (args.in.rows == 1) {
    // One panel of narrow vectors has too few independent sums to keep up with memory.
    return Tile<Arithmetic, 1, kTaskPanels>(args, packed, 0, first_panel, kStream);
  }
  const size_t panel_bytes = args.weights.panel_bytes();
  const size_t tile_inputs = static_cast<size_t>(kTileRows) * args.weights.padded_columns();
  const int tiles = end_tile - first_tile;
  for (int panel = first_panel; panel < first_panel + kTaskPanels; ++panel) {
    for (int tile = first_tile; tile < end_tile; ++tile) {
      // The tiles share the fetching of the next panel, so memory works for as long as they do.
      const Lookahead share = {panel_bytes + panel_bytes * (tile - first_tile) / tiles,
                               (Arithmetic::kStepBytes + tiles - 1) / tiles};
      const int first_row = tile * kTileRows;
      TileOfRows<Arithmetic>(args.in.rows - first_row, args, packed + tile * tile_inputs, first_row,
                             panel, tiles == 1 ? kStream : share);
    }
  }
}

template <class Arithmetic>
void Multiply(const MatMulArgs& args, ThreadPool& pool) {
  using Input = typename Arithmetic::Input;
  const int columns = args.weights.padded_columns();
  const int tiles = hwy::DivCeil(args.in.rows, kTileRows);
  const size_t tile_inputs = static_cast<size_t>(kTileRows) * columns;
  const size_t floats = tiles * tile_inputs * sizeof(Input) / sizeof(float);
  if (args.scratch.size() < floats) args.scratch.resize(floats);
  auto* packed = reinterpret_cast<Input*>(args.scratch.data());
  pool.RunGrouped(args.in.rows, 2 * kTileRows, [&](int row) HWY_ATTR {
    PackRow<Arithmetic>(args.in.row(row), args.in.columns, columns,
                        packed + row / kTileRows * tile_inputs + row % kTileRows * kMatrixBlock);
  });

  const int most_tiles = std::max<int>(4, kRowBlockBytes / (tile_inputs * sizeof(Input)));
  const int row_blocks = hwy::DivCeil(tiles, most_tiles);
  const int feature_blocks = args.weights.panels() / kTaskPanels;
  pool.Run(row_blocks * feature_blocks, [&](int task) HWY_ATTR {
    const int block = task / feature_blocks;
    RunTask<Arithmetic>(args, packed, tiles * block / row_blocks, tiles * (block + 1) / row_blocks,
                        task % feature_blocks * kTaskPanels);
  });
}

}  // namespace

void MatMulForTarget(const MatMulArgs& args, ThreadPool& pool) {
  switch (args.weights.shape().type) {
    case DType::kFloat32:
      return Multiply<WidenedWeights<float>>(args, pool);
    case DType::kFloat16:
      return Multiply<WidenedWeights<hwy::float16_t>>(args, pool);
    case DType::kBFloat16:
#if HWY_NATIVE_DOT_BF16 && HWY_ARCH_X86
      if (args.precision == Precision::kBFloat16) return Multiply<PairedBFloat16>(args, pool);
#endif
      return Multiply<WidenedWeights<hwy::bfloat16_t>>(args, pool);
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

void MatMul(const MatMulArgs& args, ThreadPool& pool) {
  HWY_DYNAMIC_DISPATCH(MatMulForTarget)(args, pool);
}

int VectorLanes() { return HWY_DYNAMIC_DISPATCH(LanesOfTarget)(); }

const char* TargetName() { return HWY_DYNAMIC_DISPATCH(NameOfTarget)(); }

}  // namespace tandem::cpu
#endif
