// Runs single instructions on given inputs, for tests/gpu/hardware.py.
//
//   hardware_probe mma|wgmma|ex2 < INPUTS > RESULTS
//
// Inputs are Tiles, or floats for ex2, and results are floats. The status is 2 if the card lacks
// the instruction.

#include <cuda_runtime_api.h>

#include <cstdlib>
#include <iostream>
#include <sstream>
#include <string>

#include "kernels/cuda/primitives.h"

namespace tandem::cuda {
namespace {

constexpr int kThreads = 4 * kWarpLanes;  // A warpgroup.
constexpr int kRows = 64;
constexpr int kColumns = 8;
constexpr int kPairs = 8;  // Of bfloat16 values, along the inner dimension.
constexpr int kLacksInstruction = 2;

// The operands of c + a * b^T.
struct Tile {
  uint32_t a[kRows][kPairs];
  uint32_t b[kColumns][kPairs];
  float c[kRows][kColumns];
};

struct Params {
  const void* inputs;
  float* results;
};

// A block has one tile, and each warp 16 of its rows. Both instructions lay out `a` and `c` as Mma
// describes.
class TileBlock {
 public:
  TANDEM_DEVICE explicit TileBlock(const Params& p)
      : tile(static_cast<const Tile*>(p.inputs)[BlockX()]),
        results_(p.results + BlockX() * kRows * kColumns) {}

  TANDEM_DEVICE static int group() { return ThreadIndex() % kWarpLanes / 4; }
  TANDEM_DEVICE static int pair() { return ThreadIndex() % 4; }
  TANDEM_DEVICE static int row() { return ThreadIndex() / kWarpLanes * 16 + group(); }

  TANDEM_DEVICE Words Left() const {
    return {{tile.a[row()][pair()], tile.a[row() + 8][pair()], tile.a[row()][pair() + 4],
             tile.a[row() + 8][pair() + 4]}};
  }

  TANDEM_DEVICE Floats Sums() const {
    return {{tile.c[row()][2 * pair()], tile.c[row()][2 * pair() + 1],
             tile.c[row() + 8][2 * pair()], tile.c[row() + 8][2 * pair() + 1]}};
  }

  TANDEM_DEVICE void Store(const Floats& sums) const {
    TANDEM_UNROLL
    for (int i = 0; i < 4; ++i) {
      results_[(row() + i / 2 * 8) * kColumns + 2 * pair() + i % 2] = sums.at[i];
    }
  }

  const Tile& tile;

 private:
  float* results_;
};

TANDEM_KERNEL(kThreads) MmaKernel(Params p) {
  const TileBlock block(p);
  const uint32_t* column = block.tile.b[TileBlock::group()];
  Floats sums = block.Sums();
  Mma(sums, block.Left(), column[TileBlock::pair()], column[TileBlock::pair() + 4]);
  block.Store(sums);
}

// `b` goes to shared memory as two core matrices of 8 columns by 16 bytes, without swizzling.
TANDEM_KERNEL(kThreads) WgmmaKernel([[maybe_unused]] Params p) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr uint64_t kCoreMatrixBytes = 128;
  __shared__ alignas(kCoreMatrixBytes) uint32_t right[2][kColumns][kPairs / 2];
  const TileBlock block(p);
  if (const int at = ThreadIndex(); at < kColumns * kPairs) {
    right[at % kPairs / 4][at / kPairs][at % 4] = block.tile.b[at / kPairs][at % kPairs];
  }
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  SyncBlock();
  // The address and the two strides between core matrices, in units of 16 bytes.
  const uint64_t descriptor = (SharedAddress(right) & 0x3FFFF) >> 4 | kCoreMatrixBytes / 16 << 16 |
                              kCoreMatrixBytes / 16 << 32;
  const Words a = block.Left();
  Floats sums = block.Sums();
  asm volatile(
      "{ .reg .pred accumulate; setp.ne.b32 accumulate, 1, 0;"
      "wgmma.fence.sync.aligned;"
      "wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%0,%1,%2,%3}, {%4,%5,%6,%7}, %8,"
      " accumulate, 1, 1, 0;"
      "wgmma.commit_group.sync.aligned;"
      "wgmma.wait_group.sync.aligned 0; }"
      : "+f"(sums.at[0]), "+f"(sums.at[1]), "+f"(sums.at[2]), "+f"(sums.at[3])
      : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "l"(descriptor)
      : "memory");
  block.Store(sums);
#endif
}

TANDEM_KERNEL(kThreads) Exp2Kernel(Params p) {
  const int at = BlockX() * kThreads + ThreadIndex();
  p.results[at] = Exp2(static_cast<const float*>(p.inputs)[at]);
}

void Check(cudaError_t result) {
  if (result == cudaSuccess) return;
  std::cerr << "CUDA failed: " << cudaGetErrorString(result) << '\n';
  std::exit(EXIT_FAILURE);
}

// Each block reads `input_bytes` and writes `results` floats.
void Run(void (*kernel)(Params), size_t input_bytes, size_t results) {
  std::ostringstream read;
  read << std::cin.rdbuf();
  const std::string inputs = read.str();
  const size_t blocks = inputs.size() / input_bytes;
  const size_t result_bytes = blocks * results * sizeof(float);

  cudaStream_t stream = nullptr;
  void* pinned = nullptr;
  void* device_inputs = nullptr;
  void* device_results = nullptr;
  Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  Check(cudaMallocHost(&pinned, inputs.size()));  // The results are no larger.
  Check(cudaMalloc(&device_inputs, inputs.size()));
  Check(cudaMalloc(&device_results, result_bytes));
  inputs.copy(static_cast<char*>(pinned), inputs.size());
  Check(cudaMemcpyAsync(device_inputs, pinned, inputs.size(), cudaMemcpyHostToDevice, stream));
  Params params = {device_inputs, static_cast<float*>(device_results)};
  void* argument = &params;
  Check(
      cudaLaunchKernel(KernelAddress(kernel), dim3(blocks), dim3(kThreads), &argument, 0, stream));
  Check(cudaMemcpyAsync(pinned, device_results, result_bytes, cudaMemcpyDeviceToHost, stream));
  Check(cudaStreamSynchronize(stream));
  std::cout.write(static_cast<const char*>(pinned), static_cast<std::streamsize>(result_bytes));
}

int Probe(const std::string& instruction) {
  cudaDeviceProp card = {};
  Check(cudaGetDeviceProperties(&card, 0));
  if (instruction == "mma") {
    Run(MmaKernel, sizeof(Tile), kRows * kColumns);
  } else if (instruction == "wgmma") {
    if (card.major != 9) return kLacksInstruction;
    Run(WgmmaKernel, sizeof(Tile), kRows * kColumns);
  } else if (instruction == "ex2") {
    Run(Exp2Kernel, kThreads * sizeof(float), kThreads);
  } else {
    std::cerr << "name an instruction: mma, wgmma or ex2\n";
    return EXIT_FAILURE;
  }
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace tandem::cuda

int main(int argc, char** argv) {
  std::ios::sync_with_stdio(false);
  return tandem::cuda::Probe(argc == 2 ? argv[1] : "");
}
