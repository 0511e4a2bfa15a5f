// The portable attention kernel.

#include "kernels/cuda/attention/attention_kernel.h"

#include "kernels/cuda/attention/attention_block.h"

namespace tandem::cuda {
namespace {

// Each warp multiplies by itself, with Mma.
struct WarpProducts {
  static constexpr int kWarps = 1;
  static constexpr bool kSplitsOperands = true;

  TANDEM_DEVICE static void Publish() {}

  template <int kKeys, int kDim>
  TANDEM_DEVICE static void Score(SharedTile<kWarpQueries, kDim> query_tile,
                                  SharedTile<kKeys, kDim> key_tile, Floats* scores) {
    const int own_key = Lane() / 16 * 8 + Lane() % 8;
    TANDEM_UNROLL
    for (int dim = 0; dim < kDim; dim += 16) {
      const Words queries = LoadQueryOperand(query_tile, dim);
      TANDEM_UNROLL
      for (int j = 0; j < kKeys / 8; j += 2) {
        const Words keys = LoadMatrices(key_tile.At(own_key, Lane() / 8 % 2 * 8, 8 * j, dim));
        Mma(scores[j], queries, keys.at[0], keys.at[1]);
        Mma(scores[j + 1], queries, keys.at[2], keys.at[3]);
      }
    }
  }

  template <int kKeys, int kValueDims>
  TANDEM_DEVICE static void AddValues(const Words* weights, SharedTile<kKeys, kValueDims> tile,
                                      Floats* sums) {
    TANDEM_UNROLL
    for (int key = 0; key < kKeys; key += 16) {
      TANDEM_UNROLL
      for (int j = 0; j < kValueDims / 8; j += 2) {
        const Words values =
            LoadMatricesTransposed(tile.At(Lane() % 16, Lane() / 16 * 8, key, 8 * j));
        Mma(sums[j], weights[key / 16], values.at[0], values.at[1]);
        Mma(sums[j + 1], weights[key / 16], values.at[2], values.at[3]);
      }
    }
  }
};

template <int kDim>
TANDEM_KERNEL(kMaxAttentionWarps* kWarpLanes)
AttendKernel(TANDEM_IN_PLACE AttentionParams p) {
  LetLaterKernelsStart();
  AttentionBlock<kDim, WarpProducts>(p).Run();
}

}  // namespace

const void* AttentionKernelAddress(int dim) {
  switch (dim) {
    case 32:
      return KernelAddress(AttendKernel<32>);
    case 64:
      return KernelAddress(AttendKernel<64>);
    case 128:
      return KernelAddress(AttendKernel<128>);
    case 256:
      return KernelAddress(AttendKernel<256>);
    default:
      return KernelAddress(AttendKernel<kMaxHeadDim>);
  }
}

}  // namespace tandem::cuda
