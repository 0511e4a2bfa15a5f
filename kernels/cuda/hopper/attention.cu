// The attention kernel with its two products on wgmma. Four warps share each read of a tile, which
// lifts the bound that shared memory sets on Mma. Each wgmma is waited for at once; a block's two
// groups of warps overlap each other's softmax.

#include <cute/tensor.hpp>

// One of CuTe's headers leaves this warning an error.
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

#include "kernels/cuda/attention/attention_block.h"
#include "kernels/cuda/hopper/calls.h"

namespace tandem::cuda::hopper {
namespace {

constexpr int kDim = kWarpGroupHeadDim;
constexpr int kKeys = TileKeys(kDim);
using Tile = SharedTile<kKeys, kDim>;
using Value = cute::bfloat16_t;
using cute::GMMA::Major;

// A tile as wgmma's right operand, [N, K]: keys by dimensions, and for values the other way round.
using KeyLayout = decltype(cute::tile_to_shape(cute::GMMA::Layout_K_SW128_Atom<Value>(),
                                               cute::Shape<cute::Int<kKeys>, cute::Int<kDim>>()));
using ValueLayout = decltype(cute::tile_to_shape(cute::GMMA::Layout_MN_SW128_Atom<Value>(),
                                                 cute::Shape<cute::Int<kDim>, cute::Int<kKeys>>(),
                                                 cute::Step<cute::_2, cute::_1>()));

constexpr bool LayoutsAreThoseOfSharedTile() {
  const cute::Swizzle<3, 4, 3> swizzle;  // Of byte addresses.
  for (int key = 0; key < kKeys; key += 3) {
    for (int dim = 0; dim < kDim; dim += 8) {
      const int as_key = swizzle(2 * KeyLayout().layout_b()(key, dim));
      const int as_value = swizzle(2 * ValueLayout().layout_b()(dim, key));
      if (as_key != Tile::Offset(key, dim) || as_value != as_key) return false;
    }
  }
  return true;
}
static_assert(LayoutsAreThoseOfSharedTile());

// sums += left * tile. A warp's share of each operand and of the sums is laid out as for Mma.
template <class Atom, class Layout>
TANDEM_DEVICE void MultiplyTile(const Words* left, Tile tile, Floats* sums) {
  constexpr int kSums = cute::size<0>(Layout()) / 2;
  constexpr int kSteps = cute::size<1>(Layout()) / 16;
  const auto mma = cute::make_tiled_mma(Atom());
  const auto values =
      cute::make_tensor(cute::make_smem_ptr(reinterpret_cast<Value*>(tile.data)), Layout());
  const auto right = mma.get_slice(0).partition_fragment_B(values);
  auto operands = cute::make_tensor<uint32_t>(cute::Shape<cute::_4, cute::_1, cute::Int<kSteps>>());
  auto results = cute::make_tensor<float>(cute::Shape<cute::Int<kSums>, cute::_1, cute::_1>());
  TANDEM_UNROLL
  for (int i = 0; i < 4 * kSteps; ++i) operands(i) = left[i / 4].at[i % 4];
  TANDEM_UNROLL
  for (int i = 0; i < kSums; ++i) results(i) = sums[i / 4].at[i % 4];

  cute::warpgroup_fence_operand(operands);
  cute::warpgroup_fence_operand(results);
  cute::warpgroup_arrive();
  const auto halves = cute::recast<Value>(operands);
  TANDEM_UNROLL
  for (int step = 0; step < kSteps; ++step) {
    cute::gemm(mma, halves(cute::_, cute::_, step), right(cute::_, cute::_, step), results);
  }
  cute::warpgroup_commit_batch();
  cute::warpgroup_wait<0>();
  cute::warpgroup_fence_operand(results);
  cute::warpgroup_fence_operand(operands);
  TANDEM_UNROLL
  for (int i = 0; i < kSums; ++i) sums[i / 4].at[i % 4] = results(i);
}

struct WarpGroupProducts {
  static constexpr int kWarps = 4;
  static constexpr bool kSplitsOperands = false;

  // Shows this thread's writes to shared memory to wgmma, which reads by another path.
  TANDEM_DEVICE static void Publish() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  TANDEM_DEVICE static void Score(SharedTile<kWarpQueries, kDim> query_tile, Tile keys,
                                  Floats* scores) {
    Words queries[kDim / 16];
    TANDEM_UNROLL
    for (int i = 0; i < kDim / 16; ++i) queries[i] = LoadQueryOperand(query_tile, 16 * i);
    using Atom = cute::SM90_64x64x16_F32BF16BF16_RS<Major::K, Major::K>;
    MultiplyTile<Atom, KeyLayout>(queries, keys, scores);
  }

  TANDEM_DEVICE static void AddValues(const Words* weights, Tile values, Floats* sums) {
    using Atom = cute::SM90_64x128x16_F32BF16BF16_RS<Major::K, Major::MN>;
    MultiplyTile<Atom, ValueLayout>(weights, values, sums);
  }
};

TANDEM_KERNEL(kMaxAttentionWarps* kWarpLanes) AttendKernel(TANDEM_IN_PLACE AttentionParams p) {
  AttentionBlock<kDim, WarpGroupProducts>(p).Run();
}

}  // namespace

const char* Attend(const void* params, CUstream_st* stream) {
  const auto& p = *static_cast<const AttentionParams*>(params);
  const LaunchShape shape = p.Shape(kMaxAttentionWarps);
  cudaError_t result = cudaFuncSetAttribute(
      AttendKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shape.shared_bytes);
  if (result == cudaSuccess) {
    AttendKernel<<<dim3(shape.x, shape.y, shape.z), shape.threads, shape.shared_bytes, stream>>>(p);
    result = cudaGetLastError();
  }
  return result == cudaSuccess ? nullptr : cudaGetErrorString(result);
}

}  // namespace tandem::cuda::hopper
