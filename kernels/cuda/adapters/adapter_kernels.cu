#include "kernels/cuda/adapters/adapter_kernels.h"

#include "kernels/cuda/activation.h"
#include "kernels/cuda/products/matrix.h"
#include "kernels/ops/adapters.h"

namespace tandem::cuda {
namespace {

constexpr int kShrinkThreads = 256;
constexpr int kShrinkSums = kAdapterTileRows * kShrinkRanks;
constexpr int kExpandThreads = 128;

TANDEM_DEVICE float WeightAt(const float* weights, size_t at) { return weights[at]; }
TANDEM_DEVICE float WeightAt(const Half* weights, size_t at) { return FirstOf(weights[at]); }

// Whether a tensor is an operand depends on the number of ranks, so in bfloat16 all are rounded.
template <class Weight>
TANDEM_DEVICE float InputAt(const Tensor& in, int row, int column) {
  const float value = Get(in, row, column);
  return std::is_same_v<Weight, Half> ? FirstOf(PackBFloat16(value, 0)) : value;
}

TANDEM_DEVICE float* ShrunkRow(const AdaptedTiles& p, int row, int update) {
  return p.shrunk + (static_cast<size_t>(row - p.first_row) * p.updates + update) * p.rank_room;
}

// A block for kShrinkRanks rows of one update's A, and one tile. Thread i sums the columns i,
// i + kShrinkThreads and so on; then the lanes of each warp are added, and then the warps in order.
template <class Weight>
TANDEM_KERNEL(kShrinkThreads)
ShrinkKernel(AdaptedTiles p) {
  const AdapterTile tile = p.tiles[BlockX()];
  if (tile.updates == nullptr) return;
  const DeviceUpdate update = tile.updates[p.product * kMaxUpdates + BlockY()];
  const int first_rank = BlockZ() * kShrinkRanks;
  if (first_rank >= update.rank) return;

  const auto* a = static_cast<const Weight*>(update.a);
  float sums[kAdapterTileRows][kShrinkRanks] = {};
  for (int column = ThreadIndex(); column < p.in.columns; column += kShrinkThreads) {
    float weights[kShrinkRanks];
    TANDEM_UNROLL
    for (int k = 0; k < kShrinkRanks; ++k) {
      const size_t rank = Min(first_rank + k, update.rank - 1);
      weights[k] = WeightAt(a, rank * p.in.columns + column);
    }
    TANDEM_UNROLL
    for (int row = 0; row < kAdapterTileRows; ++row) {
      if (row >= tile.rows) continue;
      const float x = InputAt<Weight>(p.in, tile.first_row + row, column);
      TANDEM_UNROLL
      for (int k = 0; k < kShrinkRanks; ++k) sums[row][k] = fmaf(x, weights[k], sums[row][k]);
    }
  }

  float* of_warps = Shared<float>();  // [warps, kAdapterTileRows, kShrinkRanks]
  const int warps = Min(BlockWarps(), DivideUp(p.in.columns, kWarpLanes));  // That have columns.
  TANDEM_UNROLL
  for (int i = 0; i < kShrinkSums; ++i) {
    if (i / kShrinkRanks >= tile.rows || Warp() >= warps) continue;
    const float sum = WarpReduce(sums[i / kShrinkRanks][i % kShrinkRanks], Plus());
    if (Lane() == 0) of_warps[Warp() * kShrinkSums + i] = sum;
  }
  SyncBlock();
  const int row = ThreadIndex() / kShrinkRanks;
  if (row >= tile.rows) return;
  float sum = 0;
  for (int warp = 0; warp < warps; ++warp) sum += of_warps[warp * kShrinkSums + ThreadIndex()];
  const int rank = first_rank + ThreadIndex() % kShrinkRanks;
  ShrunkRow(p, tile.first_row + row, BlockY())[rank] = sum * update.scale;
}

// Adds what the tile's adapter has for one row of the matrix to that feature's `values`.
template <class Weight>
TANDEM_DEVICE void AddUpdate(const AdaptedTiles& p, const AdapterTile& tile, int matrix_row,
                             float (&values)[kAdapterTileRows]) {
  if (tile.updates == nullptr) return;
  for (int index = 0; index < p.updates; ++index) {
    const DeviceUpdate update = tile.updates[p.product * kMaxUpdates + index];
    const int own_row = matrix_row - update.first_row;
    if (own_row < 0 || own_row >= update.rows) continue;
    const auto* b = static_cast<const Weight*>(update.b);
    float sums[kAdapterTileRows] = {};
    for (int k = 0; k < update.rank; ++k) {
      const float weight = WeightAt(b, static_cast<size_t>(k) * update.rows + own_row);
      TANDEM_UNROLL
      for (int row = 0; row < kAdapterTileRows; ++row) {
        if (row >= tile.rows) continue;
        sums[row] = fmaf(ShrunkRow(p, tile.first_row + row, index)[k], weight, sums[row]);
      }
    }
    TANDEM_UNROLL
    for (int row = 0; row < kAdapterTileRows; ++row) values[row] += sums[row];
  }
}

// These two have a thread for each feature of each tile.
template <class Weight>
TANDEM_KERNEL(kExpandThreads)
ExpandKernel(AdaptedTiles p) {
  const AdapterTile tile = p.tiles[BlockX()];
  const int feature = BlockY() * kExpandThreads + ThreadIndex();
  if (tile.updates == nullptr || feature >= p.out.columns) return;
  float values[kAdapterTileRows] = {};
  TANDEM_UNROLL
  for (int row = 0; row < kAdapterTileRows; ++row) {
    if (row < tile.rows) values[row] = RowOf(p.out, tile.first_row + row)[feature];
  }
  AddUpdate<Weight>(p, tile, feature, values);
  TANDEM_UNROLL
  for (int row = 0; row < kAdapterTileRows; ++row) {
    if (row < tile.rows) RowOf(p.out, tile.first_row + row)[feature] = values[row];
  }
}

// For a row without updates, it does just what TileWriter would have done.
template <class Weight>
TANDEM_KERNEL(kExpandThreads)
ExpandGatedKernel(AdaptedTiles p) {
  constexpr int kRun = kTileFeatures / 2;  // So many gates are stored, and then their values.
  const AdapterTile tile = p.tiles[BlockX()];
  const int feature = BlockY() * kExpandThreads + ThreadIndex();
  if (feature >= p.out.columns) return;
  const float gate_bias = p.bias == nullptr ? 0 : p.bias[feature];
  const float value_bias = p.bias == nullptr ? 0 : p.bias[p.out.columns + feature];
  float gates[kAdapterTileRows] = {};
  float values[kAdapterTileRows] = {};
  TANDEM_UNROLL
  for (int row = 0; row < kAdapterTileRows; ++row) {
    if (row >= tile.rows) continue;
    const float* sums = RowOf(p.sums, tile.first_row - p.first_row + row);
    const int stored_row = feature / kRun * kTileFeatures + feature % kRun;
    gates[row] = sums[stored_row] + gate_bias;
    values[row] = sums[stored_row + kRun] + value_bias;
  }
  AddUpdate<Weight>(p, tile, feature, gates);
  AddUpdate<Weight>(p, tile, p.out.columns + feature, values);
  TANDEM_UNROLL
  for (int row = 0; row < kAdapterTileRows; ++row) {
    if (row >= tile.rows) continue;
    Put(Activate(p.activation, gates[row], values[row]), p.out, tile.first_row + row, feature);
  }
}

template <class Weight>
void LaunchAdapterKernels(Context& context, const AdaptedTiles& work) {
  Launch(context, ShrinkKernel<Weight>,
         {.x = work.tile_count,
          .y = work.updates,
          .z = work.rank_room / kShrinkRanks,
          .threads = kShrinkThreads,
          .shared_bytes = sizeof(float) * kShrinkThreads / kWarpLanes * kShrinkSums},
         work);
  void (*expand)(AdaptedTiles) = ExpandKernel<Weight>;
  if (work.sums.data != nullptr) expand = ExpandGatedKernel<Weight>;
  Launch(context, expand,
         {.x = work.tile_count,
          .y = DivideUp(work.out.columns, kExpandThreads),
          .threads = kExpandThreads},
         work);
}

}  // namespace

void ShrinkAndExpand(Context& context, const AdaptedTiles& work) {
  if (context.precision == Precision::kFloat32) return LaunchAdapterKernels<float>(context, work);
  LaunchAdapterKernels<Half>(context, work);
}

}  // namespace tandem::cuda
