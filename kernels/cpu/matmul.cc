#include "kernels/cpu/matmul.h"

#include <algorithm>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/matmul.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/matmul_tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::cpu::HWY_NAMESPACE {
namespace {

// A task covers one RowBlock of features.
template <class Arithmetic>
constexpr int kTaskPanels = RowBlock(Arithmetic::kScaleBytes > 0) / (2 * kLanes);
// One panel of narrow vectors has too few independent sums for a lone row to keep up with memory.
template <class Arithmetic>
constexpr int kLoneRowPanels = std::min(kTaskPanels<Arithmetic>, kLanes > 4 ? 2 : 4);
// The inputs of one task should stay in the L2 cache while the panels stream past.
constexpr size_t kRowBlockBytes = 256 << 10;
constexpr size_t kStreamAheadBytes = 2048;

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
  const size_t tile_inputs = TileInputs<Arithmetic>(args.weights);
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
  const size_t tile_inputs = TileInputs<Arithmetic>(args.weights);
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
    case DType::kInt8:
      if (args.precision == Precision::kBFloat16)
        return Multiply<IntegerPairs>(args, scratch, pool);
      return Multiply<Widened<Int8Format>>(args, scratch, pool);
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
