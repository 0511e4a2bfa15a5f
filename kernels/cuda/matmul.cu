// Matrix products. The kernels differ in how they move data, and never in the order of a sum.

#include <algorithm>

#include "kernels/cuda/product_tiles.h"

namespace tandem::cuda {
namespace {

// A block of the wide kernel, and the part of it that each warp has.
constexpr int kWidePanels = 4;
constexpr int kWideRowTiles = 16;
constexpr int kWarpPanels = 2;
constexpr int kWarpRowTiles = 4;
constexpr int kWideThreads = 256;
constexpr int kStages = 4;
constexpr int kPanelWords = MatrixView::kFragments * kWarpLanes;
constexpr int kStageWords = kWidePanels * kPanelWords + kWideRowTiles * kWarpLanes;

constexpr int kPackThreads = 256;
constexpr int kMaxNarrowRowTiles = 4;
// With more rows than this, the narrow kernel would read the weights three times or more.
constexpr int kManyRows = 2 * kMaxNarrowRowTiles * kTileRows;

struct ProductParams {
  MatrixView weights;
  Tensor in;
  Words* packed;  // `in` as right operands: [matrices, row tiles, slabs, planes, kWarpLanes]
  const float* bias;
  Tensor out;
  int planes;
  int matrices;  // The grid's z picks one, with its columns of `in` and `out`.

  TANDEM_HOST_DEVICE int row_tiles() const { return DivideUp(in.rows, kTileRows); }

  TANDEM_DEVICE Words* Packed(int row_tile, int slab, int plane) const {
    const size_t tile = BlockZ() * row_tiles() + row_tile;
    const size_t index = (tile * weights.slabs() + slab) * planes + plane;
    return packed + index * kWarpLanes + Lane();
  }

  TANDEM_DEVICE Words LoadRows(int row_tile, int slab, int plane) const {
    const int row = row_tile * kTileRows + Lane() / 4;
    return LoadSlab(row < in.rows ? RowOf(in, row) + BlockZ() * weights.columns : nullptr,
                    weights.columns, slab, plane);
  }

  TANDEM_DEVICE void Store(int tile, int row_tile, const Floats& sums) const {
    StoreTile(weights, bias, tile, sums, [&](int in_tile) {
      const int row = row_tile * kTileRows + in_tile;
      return row < out.rows ? RowOf(out, row) + BlockZ() * weights.outputs : nullptr;
    });
  }
};

// A warp for each slab of each tile of rows.
TANDEM_KERNEL(kPackThreads) PackKernel(ProductParams p) {
  const int slab = BlockY() * BlockWarps() + Warp();
  if (slab >= p.weights.slabs()) return;
  for (int plane = 0; plane < p.planes; ++plane) {
    *p.Packed(BlockX(), slab, plane) = p.LoadRows(BlockX(), slab, plane);
  }
}

// A single tile of rows is not worth packing first.
template <class Format, int kRowTiles>
TANDEM_KERNEL(kNarrowThreads)
NarrowKernel(ProductParams p) {
  const int first = BlockX() * kRowTiles;
  MultiplyNarrow<Format, kRowTiles>(
      p.weights.At(BlockZ()), BlockY(), TermsOf(p.weights, p.planes), p.row_tiles() - first,
      [&](int row_tile, int slab, int plane) {
        if constexpr (kRowTiles == 1) {
          return p.LoadRows(first, slab, plane);
        } else {
          return *p.Packed(first + row_tile, slab, plane);
        }
      },
      [&](int tile, int row_tile, const Floats& sums) { p.Store(tile, first + row_tile, sums); });
}

// Walks the inner dimension in the narrow kernel's order: by split, then term, then slab.
class SlabWalk {
 public:
  TANDEM_DEVICE SlabWalk(const MatrixView& weights, int terms)
      : slabs_(weights.slabs()), split_(weights.split_slabs()), terms_(terms), term_(terms - 1) {}

  TANDEM_DEVICE bool done() const { return begin_ >= slabs_; }
  TANDEM_DEVICE int slab() const { return slab_; }
  TANDEM_DEVICE int term() const { return term_; }

  TANDEM_DEVICE void Next() {
    if (++slab_ < Min(begin_ + split_, slabs_)) return;
    if (--term_ < 0) {
      term_ = terms_ - 1;
      begin_ += split_;
    }
    slab_ = begin_;
  }

 private:
  int slabs_;
  int split_;
  int terms_;
  int term_;
  int begin_ = 0;
  int slab_ = 0;
};

// Starts copying the block's weights and rows for the walk's next slab. A stage is
// [kWidePanels, kPanelWords] and then [kWideRowTiles, kWarpLanes]. Codes fill only the start of
// their panel's place.
template <class Format>
TANDEM_DEVICE void FetchStage(const ProductParams& p, SlabWalk& walk, Words* stage) {
  if (!walk.done()) {
    TANDEM_UNROLL
    for (int round = 0; round < 2; ++round) {
      const int at = round * kWideThreads + ThreadIndex();
      const int panel = Min(BlockY() * kWidePanels + at / kPanelWords, p.weights.panels() - 1);
      const int row_tile = Min(BlockX() * kWideRowTiles + at / kWarpLanes, p.row_tiles() - 1);
      const size_t offset = p.weights.Offset(panel, walk.slab(), LeftPlane(walk.term()));
      const auto* weights = reinterpret_cast<const Words*>(p.weights.At(BlockZ()).data);
      if (at % kPanelWords < Format::kWords * kWarpLanes) {
        CopyAsync(stage + at, weights + offset + at % kPanelWords, true);
      }
      CopyAsync(stage + kWidePanels * kPanelWords + at,
                p.Packed(row_tile, walk.slab(), RightPlane(walk.term())), true);
    }
    walk.Next();
  }
  CommitCopies();
}

using WarpTiles = Floats[kWarpPanels][kWarpRowTiles][2];

// `slabs` come with their scales.
template <class Format>
TANDEM_DEVICE void MultiplyStage(const Words* stage, int first_panel, int first_row_tile,
                                 typename Format::Slab (&slabs)[kWarpPanels], int plane,
                                 WarpTiles& sums) {
  Words rows[kWarpRowTiles];
  TANDEM_UNROLL
  for (int r = 0; r < kWarpRowTiles; ++r) {
    rows[r] = stage[kWidePanels * kPanelWords + (first_row_tile + r) * kWarpLanes + Lane()];
  }
  TANDEM_UNROLL
  for (int panel = 0; panel < kWarpPanels; ++panel) {
    TANDEM_UNROLL
    for (int w = 0; w < Format::kWords; ++w) {
      slabs[panel].words[w] = stage[(first_panel + panel) * kPanelWords + w * kWarpLanes + Lane()];
    }
    Fragments fragments;
    Format::Widen(slabs[panel], plane, fragments);
    TANDEM_UNROLL
    for (int r = 0; r < kWarpRowTiles; ++r) MultiplySlab(fragments, rows[r], sums[panel][r]);
  }
}

template <class Body>
TANDEM_DEVICE void ForEachWarpTile(Body body) {
  TANDEM_UNROLL
  for (int i = 0; i < kWarpPanels * kWarpRowTiles * 2; ++i) {
    body(i / 2 / kWarpRowTiles, i / 2 % kWarpRowTiles, i % 2);
  }
}

// 128 features by 128 rows, fed through a ring of stages in shared memory.
template <class Format>
TANDEM_KERNEL(kWideThreads)
WideKernel(ProductParams p) {
  auto* stages = Shared<Words>();
  const int terms = TermsOf(p.weights, p.planes);
  const int first_panel = Warp() % 2 * kWarpPanels;
  const int first_row_tile = Warp() / 2 * kWarpRowTiles;
  SlabWalk walk(p.weights, terms);
  for (int stage = 0; stage < kStages - 1; ++stage)
    FetchStage<Format>(p, walk, stages + stage * kStageWords);

  WarpTiles totals = {};
  SlabWalk current(p.weights, terms);  // `walk` runs ahead of it.
  const unsigned turns = terms * p.weights.slabs();
  for (unsigned turn = 0; turn < turns;) {
    WarpTiles sums = {};
    for (const unsigned end = Min(turn + terms * p.weights.split_slabs(), turns); turn < end;
         ++turn) {
      typename Format::Slab slabs[kWarpPanels];
      TANDEM_UNROLL
      for (int i = 0; i < kWarpPanels; ++i) {
        const int panel = Min(BlockY() * kWidePanels + first_panel + i, p.weights.panels() - 1);
        slabs[i].scales = Format::LoadScales(p.weights.At(BlockZ()), panel, current.slab());
      }
      WaitForCopies<kStages - 2>();
      SyncBlock();  // This turn's stage has come, and all have left the last one's.
      FetchStage<Format>(p, walk, stages + (turn + kStages - 1) % kStages * kStageWords);
      MultiplyStage<Format>(stages + turn % kStages * kStageWords, first_panel, first_row_tile,
                            slabs, LeftPlane(current.term()), sums);
      current.Next();
    }
    ForEachWarpTile(
        [&](int panel, int r, int tile) { AddTile(sums[panel][r][tile], totals[panel][r][tile]); });
  }
  ForEachWarpTile([&](int panel, int r, int tile) {
    p.Store(2 * (BlockY() * kWidePanels + first_panel + panel) + tile,
            BlockX() * kWideRowTiles + first_row_tile + r, totals[panel][r][tile]);
  });
}

template <class Format, int kRowTiles>
void LaunchNarrow(Context& context, const ProductParams& p) {
  Launch(context, NarrowKernel<Format, kRowTiles>,
         {.x = DivideUp(p.row_tiles(), kRowTiles),
          .y = p.weights.panels(),
          .z = p.matrices,
          .threads = kNarrowThreads,
          .shared_bytes = NarrowSharedBytes(kRowTiles)},
         p);
}

// The narrow kernel's time grows with the rows, while the wide one's stays the same until its
// blocks fill the card. So the more rows there are, the less of the card it needs to win.
bool WideKernelPays(int rows, const LaunchShape& wide, int multiprocessors) {
  if (rows <= kMaxNarrowRowTiles * kTileRows) return false;
  const int blocks = wide.x * wide.y * wide.z;
  return blocks >= DivideUp(multiprocessors, rows > kManyRows ? 8 : 2);
}

// Blocks that share weights are neighbours in the grid, so that the L2 cache serves all but one.
template <class Format>
void Multiply(Context& context, const ProductParams& p) {
  if (p.row_tiles() == 1) return LaunchNarrow<Format, 1>(context, p);
  Launch(context, PackKernel,
         {.x = p.row_tiles(),
          .y = DivideUp(p.weights.slabs(), kPackThreads / kWarpLanes),
          .z = p.matrices,
          .threads = kPackThreads},
         p);
  if constexpr (std::is_same_v<Format, BFloat16Format>) {
    if (p.row_tiles() == 2) return LaunchNarrow<Format, 2>(context, p);
  }
  const LaunchShape wide = {.x = DivideUp(p.row_tiles(), kWideRowTiles),
                            .y = DivideUp(p.weights.panels(), kWidePanels),
                            .z = p.matrices,
                            .threads = kWideThreads,
                            .shared_bytes = kStages * kStageWords * sizeof(Words)};
  if (!WideKernelPays(p.in.rows, wide, context.multiprocessors)) {
    return LaunchNarrow<Format, kMaxNarrowRowTiles>(context, p);
  }
  Launch(context, WideKernel<Format>, wide, p);
}

}  // namespace

void MatMul(Context& context, Tensor in, const DeviceMatrix& weights, Tensor bias, Tensor out) {
  const MatrixView& view = weights.view();
  const int matrices = weights.shape().count;
  const size_t row_bytes =
      sizeof(uint16_t) * matrices * view.slabs() * kSlabColumns * context.planes();
  const int most_rows = context.workspace.size() / row_bytes / kTileRows * kTileRows;
  for (int first = 0; first < in.rows; first += most_rows) {
    const int rows = std::min(most_rows, in.rows - first);
    WithFormat(view, [&](auto format) {
      Multiply<decltype(format)>(
          context, {view, in.Rows(first, rows), reinterpret_cast<Words*>(context.workspace.data()),
                    bias.data, out.Rows(first, rows), context.planes(), matrices});
    });
  }
}

}  // namespace tandem::cuda
