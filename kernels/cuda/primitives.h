#pragma once

// Everything that a kernel asks of the hardware. Kernels use nothing else, not even threadIdx, so
// that the same sources build against an emulator that models each of these from the PTX manual.
//
// Blocks are one-dimensional and made of whole warps. All 32 lanes take part in a warp operation.

#include <cstdint>

namespace tandem::cuda {

inline constexpr int kWarpLanes = 32;

// Sixteen bytes, the most that a thread moves at once.
template <class T>
struct alignas(16) Quad {
  T at[4];
};
using Words = Quad<uint32_t>;
using Floats = Quad<float>;

struct alignas(8) Pair {
  float first;
  float second;
};

}  // namespace tandem::cuda

#ifdef TANDEM_EMULATED_PRIMITIVES
#include TANDEM_EMULATED_PRIMITIVES
#else

#define TANDEM_KERNEL(max_threads) __global__ void __launch_bounds__(max_threads, 1)
// One that leaves registers for so many blocks on a multiprocessor.
#define TANDEM_SHARING_KERNEL(max_threads, blocks) \
  __global__ void __launch_bounds__(max_threads, blocks)
#define TANDEM_DEVICE __device__ __forceinline__
#define TANDEM_UNROLL _Pragma("unroll")
#define TANDEM_KEEP_LOOP _Pragma("unroll 1")
// For a kernel's parameter that is read where it lies, so that an index into it copies nothing.
#define TANDEM_IN_PLACE const __grid_constant__

namespace tandem::cuda {

template <class Params>
const void* KernelAddress(void (*kernel)(Params)) {
  return reinterpret_cast<const void*>(kernel);
}

TANDEM_DEVICE int ThreadIndex() { return threadIdx.x; }
TANDEM_DEVICE int BlockThreads() { return blockDim.x; }
TANDEM_DEVICE int BlockX() { return blockIdx.x; }
TANDEM_DEVICE int BlockY() { return blockIdx.y; }
TANDEM_DEVICE int BlockZ() { return blockIdx.z; }
TANDEM_DEVICE int GridX() { return gridDim.x; }

// The block's shared memory, whose size the launch gives.
template <class T>
TANDEM_DEVICE T* Shared() {
  extern __shared__ Words shared_memory[];
  return reinterpret_cast<T*>(shared_memory);
}

TANDEM_DEVICE void SyncBlock() { __syncthreads(); }
TANDEM_DEVICE void SyncWarp() { __syncwarp(); }

// The value that `lane` passes.
TANDEM_DEVICE uint32_t ShuffleWord(uint32_t value, int lane) {
  return __shfl_sync(~0U, value, lane);
}

// Bit i says whether lane i passes true.
TANDEM_DEVICE uint32_t Ballot(bool vote) { return __ballot_sync(~0U, vote); }
TANDEM_DEVICE int CountBits(uint32_t bits) { return __popc(bits); }

// Returns the old value. There is no such operation for floats, whose sum would depend on timing.
TANDEM_DEVICE int AtomicAdd(int* sum, int addend) { return atomicAdd(sum, addend); }

// This thread's earlier reads and writes come before its later ones, for the whole device.
TANDEM_DEVICE void Fence() { __threadfence(); }

// A kernel that is launched as a dependent may start once all blocks of the one before have called
// this, or ended. Until it has called AwaitEarlierKernels, it may read only weights
// and what the pass has staged.
TANDEM_DEVICE void LetLaterKernelsStart() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

TANDEM_DEVICE void AwaitEarlierKernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// c[16, 8] += a[16, 16] * b[16, 8], in bfloat16. With g = lane / 4 and t = lane % 4, a lane holds
//   a: rows g, g + 8, g, g + 8 at columns 2t, 2t, 2t + 8, 2t + 8, each with the next column;
//   b: column g at rows 2t and 2t + 8, each with the next row;
//   c: (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1).
TANDEM_DEVICE void Mma(Floats& c, const Words& a, uint32_t b0, uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9},"
      " {%0,%1,%2,%3};"
      : "+f"(c.at[0]), "+f"(c.at[1]), "+f"(c.at[2]), "+f"(c.at[3])
      : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1));
}

TANDEM_DEVICE uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Loads four 8 x 8 matrices of 16-bit values from shared memory. Lane 8m + r passes row r of matrix
// m. Word m of the result is that matrix's row lane / 4 at columns 2 * (lane % 4) and the next.
TANDEM_DEVICE Words LoadMatrices(const void* row) {
  Words m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m.at[0]), "=r"(m.at[1]), "=r"(m.at[2]), "=r"(m.at[3])
               : "r"(SharedAddress(row))
               : "memory");
  return m;
}

// The same, with each matrix transposed.
TANDEM_DEVICE Words LoadMatricesTransposed(const void* row) {
  Words m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m.at[0]), "=r"(m.at[1]), "=r"(m.at[2]), "=r"(m.at[3])
               : "r"(SharedAddress(row))
               : "memory");
  return m;
}

// Starts copying 16 bytes from global to shared memory, or zeros unless `valid`.
TANDEM_DEVICE void CopyAsync(void* to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(SharedAddress(to)), "l"(from),
               "r"(valid ? 16 : 0)
               : "memory");
}

// Makes a group of the copies that this thread has started since its last.
TANDEM_DEVICE void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's latest `kPending` groups. Other threads need a barrier after it.
template <int kPending>
TANDEM_DEVICE void WaitForCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Asks for these bytes to be brought into the L2 cache, on cards that have an instruction for it.
// It reads no value, so another kernel may be writing them.
TANDEM_DEVICE void PrefetchToL2([[maybe_unused]] const void* from, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  const auto address = reinterpret_cast<uintptr_t>(from);
  const uint32_t whole_pieces = (bytes + address % 16) / 16 * 16;
  if (whole_pieces == 0) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address / 16 * 16),
               "r"(whole_pieces));
#endif
}

// Byte i of the result is the byte that nibble i of `choices` names: 0 to 3 are those of `low`, and
// 4 to 7 those of `high`.
TANDEM_DEVICE uint32_t PickBytes(uint32_t low, uint32_t high, uint32_t choices) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(choices));
  return bytes;
}

// Rounds two values to bfloat16, to nearest even. `first` goes in the low half.
TANDEM_DEVICE uint32_t PackBFloat16(float first, float second) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

TANDEM_DEVICE float WidenFloat16(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Two E4M3 codes, of which neither is NaN. The first is in the low byte.
TANDEM_DEVICE Pair WidenFloat8Pair(uint16_t codes) {
#if __CUDA_ARCH__ >= 890
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes));
  return {WidenFloat16(halves), WidenFloat16(halves >> 16)};
#else
  // With its exponent at the low end of a float16's, a code is 256 times too small.
  const uint32_t spread = PickBytes(codes, 0, 0x1404);
  const uint32_t halves = (spread & 0x80008000) | (spread >> 1 & 0x3F803F80);
  return {256 * WidenFloat16(halves), 256 * WidenFloat16(halves >> 16)};
#endif
}

TANDEM_DEVICE uint32_t BitsOf(float value) { return __float_as_uint(value); }
TANDEM_DEVICE float FloatOf(uint32_t bits) { return __uint_as_float(bits); }

// 2^x within two units in the last place, and exactly 1 at 0. Subnormal results are 0.
TANDEM_DEVICE float Exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// 1 / x within one unit in the last place. Subnormal results are 0.
TANDEM_DEVICE float Reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

}  // namespace tandem::cuda

#endif
