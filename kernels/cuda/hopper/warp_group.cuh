#pragma once

// What our own kernels on wgmma share. Four warps, a warp group, multiply together, while another
// group fetches for them through a ring of stages in shared memory.

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

// One of those headers leaves this warning an error.
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

#include "kernels/cuda/device.h"

namespace tandem::cuda::hopper {

inline constexpr int kGroupWarps = 4;
inline constexpr int kGroupThreads = kGroupWarps * kWarpLanes;

// The compiler knows this to be the same in all lanes.
TANDEM_DEVICE int WarpGroup() { return Shuffle(ThreadIndex() / kGroupThreads, 0); }

// Names a SharedTile, at a multiple of 1,024 bytes, as an operand of wgmma. `block_bytes` is the
// distance between its blocks of 64 columns, and matters only if it is read transposed.
TANDEM_DEVICE uint64_t DescribeTile(const std::byte* tile, int block_bytes = 16) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kEightRows = uint64_t{1024 / 16} << 32;
  return kSwizzle128 | kEightRows | (block_bytes / 16 << 16 | SharedAddress(tile) / 16 % (1 << 14));
}

// The same tile, from so many bytes further on. A tile never crosses the end of shared memory.
TANDEM_DEVICE uint64_t Further(uint64_t tile, int bytes) {
  return (tile >> 32 << 32) | (static_cast<uint32_t>(tile) + bytes / 16);
}

// Starts sums = left * right, or += if it `adds`, with one of CuTe's instructions. A warp's share
// of `left` and of the sums is laid out as for Mma.
template <class Instruction, int kTiles>
TANDEM_DEVICE void StartProduct(const Words& left, uint64_t right, bool adds,
                                Floats (&sums)[kTiles]) {
  const auto scale = adds ? cute::SM90::GMMA::ScaleOut::One : cute::SM90::GMMA::ScaleOut::Zero;
  [&]<int... kAt>(std::integer_sequence<int, kAt...>) {
    Instruction::fma(left.at[0], left.at[1], left.at[2], left.at[3], right,
                     sums[kAt / 4].at[kAt % 4]..., scale);
  }(std::make_integer_sequence<int, 4 * kTiles>());
}

// Starts sums += left * right, where both are in shared memory.
template <class Instruction, int kTiles>
TANDEM_DEVICE void StartProduct(uint64_t left, uint64_t right, Floats (&sums)[kTiles]) {
  [&]<int... kAt>(std::integer_sequence<int, kAt...>) {
    Instruction::fma(left, right, sums[kAt / 4].at[kAt % 4]..., cute::SM90::GMMA::ScaleOut::One);
  }(std::make_integer_sequence<int, 4 * kTiles>());
}

// wgmma reads shared memory by another path than stores and copies write it.
TANDEM_DEVICE void ShowWritesToProducts() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Keeps the compiler from moving a use of these registers across this point, since it does not know
// that a product may still be working on them.
template <class T, int kCount>
TANDEM_DEVICE void Pin(Quad<T> (&registers)[kCount]) {
  TANDEM_UNROLL
  for (int i = 0; i < 4 * kCount; ++i) cute::warpgroup_fence_operand(registers[i / 4].at[i % 4]);
}

// The barriers of a ring, in shared memory. Turn t uses stage t % kStages.
template <int kStages>
class Ring {
 public:
  // By all threads of the block.
  TANDEM_DEVICE void Start(int fetching_threads, int using_warps) {
    if (ThreadIndex() < kStages) {
      cutlass::arch::ClusterBarrier::init(&full_[ThreadIndex()], fetching_threads);
      cutlass::arch::ClusterBarrier::init(&free_[ThreadIndex()], using_warps);
    }
    SyncBlock();
  }

  TANDEM_DEVICE void AwaitFree(unsigned turn) {
    cutlass::arch::ClusterBarrier::wait(&free_[turn % kStages], (turn / kStages + 1) % 2);
  }
  // The stage is full once all fetching threads' copies so far have come.
  TANDEM_DEVICE void FillWithCopies(unsigned turn) {
    cutlass::arch::cpasync_barrier_arrive_noinc(&full_[turn % kStages]);
  }
  // Or once they have all called this, after their stores.
  TANDEM_DEVICE void FillWithStores(unsigned turn) {
    ShowWritesToProducts();
    cutlass::arch::ClusterBarrier::arrive(&full_[turn % kStages]);
  }
  TANDEM_DEVICE void AwaitFull(unsigned turn) {
    cutlass::arch::ClusterBarrier::wait(&full_[turn % kStages], turn / kStages % 2);
  }
  TANDEM_DEVICE void Free(unsigned turn) {
    if (Lane() == 0) cutlass::arch::ClusterBarrier::arrive(&free_[turn % kStages]);
  }

 private:
  uint64_t full_[kStages];
  uint64_t free_[kStages];
};

// Returns null or the text of an error, as a LibraryCall does.
template <class Params>
const char* LaunchOwnKernel(void (*kernel)(Params), const LaunchShape& shape, const Params& params,
                            CallPlace place) {
  cudaLaunchAttribute attribute = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  attribute.val.programmaticStreamSerializationAllowed = place.dependent ? 1 : 0;
  const cudaLaunchConfig_t config = {.gridDim = dim3(shape.x, shape.y, shape.z),
                                     .blockDim = dim3(shape.threads),
                                     .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
                                     .stream = place.stream,
                                     .attrs = &attribute,
                                     .numAttrs = 1};
  cudaError_t result =
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shape.shared_bytes);
  if (result == cudaSuccess) result = cudaLaunchKernelEx(&config, kernel, params);
  return result == cudaSuccess ? nullptr : cudaGetErrorString(result);
}

}  // namespace tandem::cuda::hopper
