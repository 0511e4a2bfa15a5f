// Our own products on wgmma, for what CUTLASS's do not do: they widen quantised weights, gather the
// rows of experts, and fetch their first weights while the kernel before still runs.
//
//   two warps:  rows ------------------------------> ring of tiles --> a warp group for
//   two warps:  weights ---------------------------/                   each 64 features
//               or codes --> ring --> a warp group /

#include "kernels/cuda/hopper/calls.h"
#include "kernels/cuda/hopper/warp_group.cuh"
#include "kernels/cuda/products/code_tile.h"
#include "kernels/cuda/products/tile_writer.h"

namespace tandem::cuda::hopper {
namespace {

constexpr int kGroupFeatures = kGroupWarps * kTileFeatures;
constexpr int kCopyingThreads = kGroupThreads / 2;  // Of rows, and again of weights.

template <int kRows>
auto InstructionFor() {
  using namespace cute::SM90::GMMA;
  if constexpr (kRows == 32) return MMA_64x32x16_F32BF16BF16_SS<Major::K, Major::K>();
  if constexpr (kRows == 64) return MMA_64x64x16_F32BF16BF16_SS<Major::K, Major::K>();
  if constexpr (kRows == 128) return MMA_64x128x16_F32BF16BF16_SS<Major::K, Major::K>();
}

template <int kFeatures, int kRows, bool kCodes>
class GroupProduct {
  static constexpr int kColumns = 64;
  static constexpr int kMultiplyingGroups = kFeatures / kGroupFeatures;
  static constexpr int kHelpingGroups = kCodes ? 2 : 1;
  using RowTile = SharedTile<kRows, kColumns>;
  using WeightTile = SharedTile<kFeatures, kColumns>;
  using Codes = CodeTile<kFeatures, kColumns>;

 public:
  static constexpr int kThreads = (kHelpingGroups + kMultiplyingGroups) * kGroupThreads;
  // Small tiles are bound by the memory, which a second block keeps busy while one starts or ends.
  static constexpr int kBlocks = kMultiplyingGroups == 1 ? 2 : 1;  // On a multiprocessor.

 private:
  static constexpr int kRoom = (kBlocks == 2 ? 112 : 224) << 10;
  static constexpr int kStageBytes = RowTile::kBytes + WeightTile::kBytes;
  static constexpr int kStages = kCodes ? (kRows == 256 ? 3 : 4) : kRoom / kStageBytes;
  static constexpr int kCodeStages = kCodes ? (kRoom - kStages * kStageBytes) / Codes::kBytes : 1;

 public:
  struct Memory {
    std::byte tiles[kStages][kStageBytes];
    std::byte codes[kCodeStages][kCodes ? Codes::kBytes : sizeof(Words)];
    Ring<kStages> tile_ring;
    Ring<kCodeStages> code_ring;
    const std::byte* inputs[kRows];
  };

  TANDEM_DEVICE explicit GroupProduct(const Product& product)
      : p_(product),
        share_(Tiling{kFeatures, kRows, kColumns}.ShareOf(product, BlockX())),
        turns_(DivideUp(product.weights.columns, kColumns)),
        memory_(*Shared<Memory>()) {}

  TANDEM_DEVICE void Run() const {
    if (share_.row_count() == 0) return;
    memory_.tile_ring.Start(kCopyingThreads + (kCodes ? kGroupThreads : kCopyingThreads),
                            kMultiplyingGroups * kGroupWarps);
    if (kCodes) memory_.code_ring.Start(kCopyingThreads, kGroupWarps);
    for (int row = ThreadIndex(); row < kRows; row += kThreads) {
      const int own = Min(share_.rows.first + row, share_.rows.end - 1);
      memory_.inputs[row] = p_.Input(share_.matrix, own);
    }
    SyncBlock();

    // The sums of the largest tile need more registers than an even share.
    constexpr bool kMovesRegisters = kRows == 256;
    const int group = WarpGroup();
    if (group == 0) {
      if constexpr (kMovesRegisters) cutlass::arch::warpgroup_reg_dealloc<56>();
      if (ThreadIndex() < kCopyingThreads) {
        FetchRows();
      } else {
        FetchWeights();
      }
      CommitCopies();
      WaitForCopies<0>();  // The copies and their arrivals need the thread to be there.
    } else if (group < kHelpingGroups) {
      if constexpr (kMovesRegisters) cutlass::arch::warpgroup_reg_dealloc<88>();
      if constexpr (kCodes)
        WithQuantizedType(p_.weights.type, [&]<DType kType> { Widen<kType>(); });
    } else {
      if constexpr (kMovesRegisters) cutlass::arch::warpgroup_reg_alloc<184>();
      Multiply((group - kHelpingGroups) * kGroupFeatures);
    }
  }

 private:
  static constexpr int kRowsAtOnce = kCopyingThreads / (kColumns / 8);
  TANDEM_DEVICE static int own_row() { return ThreadIndex() / 8 % kRowsAtOnce; }
  TANDEM_DEVICE static int own_column() { return ThreadIndex() % 8 * 8; }

  TANDEM_DEVICE RowTile Rows(unsigned turn) const { return {memory_.tiles[turn % kStages]}; }
  TANDEM_DEVICE WeightTile Weights(unsigned turn) const {
    return {memory_.tiles[turn % kStages] + RowTile::kBytes};
  }
  TANDEM_DEVICE Codes CodesOf(unsigned turn) const { return {memory_.codes[turn % kCodeStages]}; }

  // Columns past the last come as zeros, in rows and weights alike. Whatever lies in the rows and
  // the features past the last bears only on sums that are not stored.
  TANDEM_DEVICE void FetchRows() const {
    AwaitEarlierKernels();
    TANDEM_KEEP_LOOP
    for (int turn = 0; turn < turns_; ++turn) {
      const int column = turn * kColumns + own_column();
      const bool has_column = column < p_.weights.columns;
      memory_.tile_ring.AwaitFree(turn);
      constexpr int kBatch = 4;
      TANDEM_KEEP_LOOP
      for (int first = 0; first < share_.row_count(); first += kBatch * kRowsAtOnce) {
        const std::byte* from[kBatch];
        TANDEM_UNROLL
        for (int i = 0; i < kBatch; ++i)
          from[i] = memory_.inputs[first + i * kRowsAtOnce + own_row()];
        TANDEM_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          const int row = first + i * kRowsAtOnce;
          CopyAsync(Rows(turn).At(own_row(), own_column(), row, 0),
                    from[i] + (has_column ? 2 * column : 0),
                    has_column && row + own_row() < share_.row_count());
        }
      }
      memory_.tile_ring.FillWithCopies(turn);
    }
  }

  TANDEM_DEVICE void FetchWeights() const {
    if constexpr (kCodes) {
      const CodeFetcher<kFeatures, kColumns, kCopyingThreads> fetcher(
          p_.weights, share_.matrix, share_.first_feature, ThreadIndex() % kCopyingThreads);
      TANDEM_KEEP_LOOP
      for (int turn = 0; turn < turns_; ++turn) {
        memory_.code_ring.AwaitFree(turn);
        fetcher.Fetch(turn * kColumns, CodesOf(turn));
        memory_.code_ring.FillWithCopies(turn);
      }
    } else {
      const std::byte* own = p_.weights.Row(share_.matrix, share_.first_feature + own_row());
      TANDEM_KEEP_LOOP
      for (int turn = 0; turn < turns_; ++turn) {
        const int column = turn * kColumns + own_column();
        const bool has_column = column < p_.weights.columns;
        const std::byte* from = own + (has_column ? 2 * column : 0);
        memory_.tile_ring.AwaitFree(turn);
        TANDEM_UNROLL
        for (int feature = 0; feature < kFeatures; feature += kRowsAtOnce) {
          if (feature >= share_.feature_count) break;
          CopyAsync(Weights(turn).At(own_row(), own_column(), feature, 0),
                    from + feature * p_.weights.pitch, has_column);
        }
        memory_.tile_ring.FillWithCopies(turn);
      }
    }
  }

  template <DType kType>
  TANDEM_DEVICE void Widen() const {
    const int thread = ThreadIndex() % kGroupThreads;
    const int feature = thread % kFeatures;
    TANDEM_KEEP_LOOP
    for (int turn = 0; turn < turns_; ++turn) {
      memory_.code_ring.AwaitFull(turn);
      memory_.tile_ring.AwaitFree(turn);
      TANDEM_KEEP_LOOP
      for (int slab = thread / kFeatures; slab < Codes::kSlabs; slab += kGroupThreads / kFeatures) {
        if (turn * kColumns + slab * kSlabColumns < p_.weights.columns) {
          CodesOf(turn).template Widen<kType>(p_.weights, turn * kColumns, feature, slab,
                                              /*plane=*/0, Weights(turn));
          continue;
        }
        for (int column = 0; column < kSlabColumns; column += 8) {
          *Weights(turn).At(feature, slab * kSlabColumns + column) = {};
        }
      }
      memory_.tile_ring.FillWithStores(turn);
      SyncWarp();
      memory_.code_ring.Free(turn);
    }
  }

  TANDEM_DEVICE void Multiply(int first_feature) const {
    // The compiler refuses an instruction that needs more registers than a thread starts with.
    constexpr int kPartRows = Min(kRows, 128);
    constexpr int kParts = kRows / kPartRows;
    using Instruction = decltype(InstructionFor<kPartRows>());
    AwaitEarlierKernels();
    Floats sums[kParts][kPartRows / kTileRows] = {};
    TANDEM_UNROLL
    for (auto& part : sums) Pin(part);
    TANDEM_KEEP_LOOP
    for (int turn = 0; turn < turns_; ++turn) {
      const uint64_t weights =
          DescribeTile(Weights(turn).data + WeightTile::Offset(first_feature, 0));
      const uint64_t rows = DescribeTile(Rows(turn).data);
      memory_.tile_ring.AwaitFull(turn);
      ShowWritesToProducts();
      cute::warpgroup_arrive();
      TANDEM_UNROLL
      for (int byte = 0; byte < 2 * kColumns; byte += 32) {
        TANDEM_UNROLL
        for (int part = 0; part < kParts; ++part) {
          const int row_byte = RowTile::Offset(part * kPartRows, 0) + byte;
          StartProduct<Instruction>(Further(weights, byte), Further(rows, row_byte), sums[part]);
        }
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (turn > 0) memory_.tile_ring.Free(turn - 1);
    }
    cute::warpgroup_wait<0>();
    const int feature = share_.first_feature + first_feature + Warp() % kGroupWarps * kTileFeatures;
    const TileWriter writer(p_, share_.matrix, feature, Lane());
    TANDEM_UNROLL
    for (int part = 0; part < kParts; ++part) {
      Pin(sums[part]);
      writer.Write({share_.rows.first + part * kPartRows, share_.rows.end}, sums[part]);
    }
  }

  const Product& p_;
  const BlockShare share_;
  const int turns_;
  Memory& memory_;
};

template <class Block>
TANDEM_SHARING_KERNEL(Block::kThreads, Block::kBlocks)
GroupProductKernel(TANDEM_IN_PLACE Product product) {
  LetLaterKernelsStart();
  if (product.grouped()) AwaitEarlierKernels();
  Block(product).Run();
}

template <int kFeatures, int kRows, bool kCodes>
const char* LaunchTile(const Product& product, CallPlace place) {
  using Block = GroupProduct<kFeatures, kRows, kCodes>;
  const LaunchShape shape = {.x = Tiling{kFeatures, kRows}.Blocks(product),
                             .threads = Block::kThreads,
                             .shared_bytes = sizeof(typename Block::Memory)};
  return LaunchOwnKernel(GroupProductKernel<Block>, shape, product, place);
}

}  // namespace

template <int kFeatures, int kRows>
const char* MultiplyByOwn(const void* call, CallPlace place) {
  const Product& product = static_cast<const ProductCall*>(call)->product;
  if constexpr (kRows < 256) {
    if (!IsQuantized(product.weights.type))
      return LaunchTile<kFeatures, kRows, false>(product, place);
  }
  return LaunchTile<kFeatures, kRows, true>(product, place);
}

template const char* MultiplyByOwn<64, 32>(const void*, CallPlace);
template const char* MultiplyByOwn<64, 64>(const void*, CallPlace);
template const char* MultiplyByOwn<128, 128>(const void*, CallPlace);
template const char* MultiplyByOwn<128, 256>(const void*, CallPlace);

}  // namespace tandem::cuda::hopper
