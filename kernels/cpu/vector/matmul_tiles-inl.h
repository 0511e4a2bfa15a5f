// A product's work on one tile of registers. Highway includes this once for each target.
#if defined(TANDEM_KERNELS_CPU_MATMUL_TILES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TANDEM_KERNELS_CPU_MATMUL_TILES_INL_H_
#undef TANDEM_KERNELS_CPU_MATMUL_TILES_INL_H_
#else
#define TANDEM_KERNELS_CPU_MATMUL_TILES_INL_H_
#endif

#include "kernels/cpu/matmul.h"
#include "kernels/cpu/vector/activation-inl.h"
#include "kernels/cpu/vector/matmul_arithmetic-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::cpu::HWY_NAMESPACE {

// A tile is up to kTileRows rows times one panel, held in registers. Its inputs are packed as
// [columns / kMatrixBlock, kTileRows, kMatrixBlock], so each lies at a constant offset.
using Tile = MatMulScratch::Tile;
inline constexpr int kTileRows = kRegisters * 3 / 8;  // Their sums fill 3/4 of the registers.
// A tile that is not full has at most this many rows, since each size is code of its own.
inline constexpr int kShortTileRows = HWY_MIN(kTileRows - 1, 8);
inline constexpr size_t kLineBytes = 64;

// Whether weights are fetched as one stream, into the nearest cache. A Zen 5 reads that faster than
// several, and its bfloat16 product keeps up. On a Xeon it leaves a quarter of the bandwidth
// unused.
template <class Arithmetic>
inline constexpr bool kReadsOneStream =
    HWY_NATIVE_DOT_BF16 && HWY_ARCH_X86 && std::is_same_v<Arithmetic, PairedBFloat16>;

// The weights that a tile fetches for later use while it computes.
struct Lookahead {
  size_t distance;  // From the start of the tile's panel.
  size_t gap;       // Between the cache lines that one step fetches.
  size_t slowness;  // It moves on this many times slower than the tile.
};

// Adds the bias and then the rows' addends to a tile's `sums`, whose outputs start at `feature`.
inline HWY_NOINLINE void AddToSums(const MatMulArgs& args, const Tile& tile, int feature,
                                   float* sums) {
  const MatrixShape& shape = args.weights.shape();
  const int count = shape.outputs() - feature;
  const auto add = [&](const float* addend) HWY_ATTR {
    const Vector second = shape.gated ? LoadUpTo(addend + shape.outputs(), count)
                                      : LoadUpTo(addend + kLanes, count - kLanes);
    StoreAs(hn::Add(Widen(sums), LoadUpTo(addend, count)), sums);
    StoreAs(hn::Add(Widen(sums + kLanes), second), sums + kLanes);
  };
  for (const int row : tile.rows) {
    if (args.bias.data != nullptr) {
      add(args.bias.data + static_cast<size_t>(tile.matrix) * shape.rows + feature);
    }
    if (args.addends != nullptr && args.addends[row] != nullptr) add(args.addends[row] + feature);
    sums += 2 * kLanes;
  }
}

// Kept out of line so that its constants take no registers from the loop that feeds it.
inline HWY_NOINLINE void StoreTile(const MatMulArgs& args, const Tile& tile, int panel,
                                   float* sums) {
  const MatrixShape& shape = args.weights.shape();
  const int feature = panel * (shape.gated ? kLanes : 2 * kLanes);
  const int count = shape.outputs() - feature;
  if (args.bias.data != nullptr || args.addends != nullptr) AddToSums(args, tile, feature, sums);
  // These are copies, or they would be read again after every store.
  const Tensor out = args.out;
  if (shape.gated) {
    const Activation activation = shape.activation;
    for (const int row : tile.rows) {
      const Vector activated = Activate(activation, Widen(sums), Widen(sums + kLanes));
      StoreUpTo(activated, out.row(row) + feature, count);
      sums += 2 * kLanes;
    }
    return;
  }
  for (const int row : tile.rows) {
    StoreUpTo(Widen(sums), out.row(row) + feature, count);
    StoreUpTo(Widen(sums + kLanes), out.row(row) + feature + kLanes, count - kLanes);
    sums += 2 * kLanes;
  }
}

// The rows of a long pass have left the near caches, and a tile's stores would wait for them all.
HWY_INLINE void PrefetchOutputs(const MatMulArgs& args, const Tile& tile, int panel) {
  const int features = args.weights.shape().gated ? kLanes : 2 * kLanes;
  for (const int row : tile.rows) {
    const float* out = args.out.row(row) + panel * features;
    __builtin_prefetch(out, 1);
    __builtin_prefetch(out + features - 1, 1);
  }
}

template <bool kIntoNearest, size_t kBytes>
HWY_INLINE void Prefetch(const std::byte* from, const Lookahead& lookahead) {
  TANDEM_UNROLL
  for (size_t line = 0; line * kLineBytes < kBytes; ++line) {
    __builtin_prefetch(from + line * lookahead.gap, 0, kIntoNearest ? 3 : 2);
  }
}

// Inputs in one tile's memory.
template <class Arithmetic>
size_t TileInputs(Arithmetic /*kind*/, const PackedMatrix& weights) {
  return static_cast<size_t>(kTileRows) * weights.padded_columns();
}

template <int kRows, int kPanels, class Arithmetic>
HWY_NOINLINE void MultiplyTile(Arithmetic /*kind*/, const MatMulArgs& args,
                               const typename Arithmetic::Input* in, const Tile& tile,
                               int first_panel, Lookahead lookahead) {
  // A lone row uses what it fetches at once.
  constexpr bool kIntoNearest = kRows == 1 || kReadsOneStream<Arithmetic>;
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
  const size_t stride = hwy::DivCeil(Arithmetic::kStepBytes, lookahead.slowness);
  const size_t scale_stride = hwy::DivCeil(Arithmetic::kScaleBytes, lookahead.slowness);
  for (const std::byte* end = step + panel_bytes; step < end; in += kTileRows * kMatrixBlock) {
    if constexpr (Arithmetic::kScaleBytes > 0) {
      if (scaled_blocks-- == 0) {
        TANDEM_UNROLL
        for (int panel = 0; panel < kPanels; ++panel) {
          Prefetch<kIntoNearest, Arithmetic::kScaleBytes>(ahead + panel * panel_bytes, lookahead);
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
        Prefetch<kIntoNearest, Arithmetic::kStepBytes>(ahead + panel * panel_bytes, lookahead);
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

template <class Arithmetic>
void PackTile(Arithmetic /*kind*/, const MatMulArgs& args, const Tile& tile,
              typename Arithmetic::Input* to) {
  const int columns = args.in.columns;
  const int padded = args.weights.padded_columns();
  for (const int row : tile.rows) {
    const float* from = args.in.row(row / args.groups.fan_out);
    typename Arithmetic::Input* block = to;
    for (int first = 0; first < padded; first += kMatrixBlock, block += kTileRows * kMatrixBlock) {
      TANDEM_UNROLL
      for (int i = 0; i < kMatrixBlock; i += kLanes) {
        Arithmetic::Pack(LoadUpTo(from + first + i, columns - first - i), block + i);
      }
    }
    to += kMatrixBlock;
  }
}

}  // namespace tandem::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
