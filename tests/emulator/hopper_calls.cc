// Stands in for kernels/cuda/hopper/, which only nvcc compiles. Each call's arguments are checked
// against what CUTLASS and the hardware require, and a twin computes from those arguments alone.

#include <cuda_runtime_api.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <string>
#include <string_view>

#include "kernels/cuda/attention/attention_kernel.h"
#include "kernels/cuda/hopper/calls.h"
#include "kernels/cuda/products/tile_writer.h"
#include "kernels/cuda/products/tiling.h"
#include "kernels/ops/experts.h"
#include "tests/emulator/card.h"
#include "tests/emulator/tensor_core.h"

namespace tandem::cuda::hopper {
namespace {

void Require(bool holds, std::string_view what) {
  if (!holds) emulator::Fault(std::string("a library call requires that ").append(what));
}

bool Aligned(size_t value, size_t to = 16) { return value % to == 0; }
bool Aligned(const void* address, size_t to = 16) {
  return Aligned(reinterpret_cast<uintptr_t>(address), to);
}

void CheckArguments(const ProductCall& call, bool grouped, bool float8) {
  const Product& p = call.product;
  const MatrixView& weights = p.weights;
  Require(emulator::ChosenCard().architecture == 90, "the card is sm_90");
  Require(call.multiprocessors > 0 && p.rows > 0 && p.matrices > 0, "nothing is empty");
  Require(p.grouped() == grouped && (!grouped || p.matrices <= kMaxExperts),
          "groups fit the kernel");
  Require(p.fan_out == 0, "rows are gathered");
  Require(p.in.planes == 1 && weights.planes == 1, "operands have one plane");
  Require(float8 ? weights.type == DType::kFloat8 : !IsQuantized(weights.type), "types match");
  Require((p.in.scales != nullptr) == float8, "only codes have scales");
  Require(Aligned(weights.data) && Aligned(weights.pitch) && Aligned(weights.bytes) &&
              Aligned(p.in.data) && Aligned(p.in.pitch) && Aligned(p.in.matrix_bytes),
          "a tensor map's address and strides are multiples of 16 bytes");
  Require(Aligned(weights.columns, 8), "rows are whole pieces of 16 bytes");
  Require(grouped ? p.in.matrix_bytes == 0 : p.in.matrix_bytes > 0, "only a stack has runs");
  Require(Aligned(call.scratch, 256) && emulator::IsDeviceMemory(call.scratch, kScratchBytes),
          "there is scratch");

  const size_t run_bytes = static_cast<size_t>(weights.columns) * (float8 ? 1 : 2);
  const size_t input_bytes = p.Input(p.matrices - 1, p.rows - 1) + run_bytes - p.in.data;
  Require(emulator::IsDeviceMemory(weights.data, p.matrices * weights.bytes) &&
              emulator::IsDeviceMemory(p.in.data, input_bytes) &&
              emulator::IsDeviceMemory(p.out.data, sizeof(float) * p.out.size()),
          "each operand lies within one allocation");
  if (!float8) return;
  Require(weights.factors[kGroupScale].columns == kPartColumns &&
              Aligned(weights.columns, kPartColumns),
          "a scale serves 128 columns");
  Require(Aligned(p.in.scales, 4) && Aligned(weights.factors[kGroupScale].start, 4),
          "scales are aligned");
}

// As a tensor map does, it reads zeros beyond the matrix and the rows.
void MultiplyColumns(const Product& p, int matrix, int feature, RowSpan rows, int first_column,
                     int end_column, float (&sums)[16][8]) {
  const bool float8 = p.in.scales != nullptr;
  const auto value = [&](const std::byte* row, int column) -> uint16_t {
    if (column >= end_column) return 0;
    return float8 ? static_cast<uint8_t>(row[column])
                  : reinterpret_cast<const uint16_t*>(row)[column];
  };
  emulator::TileOperands operands = {.depth = float8 ? 32 : 16};
  for (int column = first_column; column < end_column; column += operands.depth) {
    for (int i = 0; i < kTileFeatures; ++i) {
      const std::byte* weights = p.weights.Row(matrix, feature + i);
      for (int k = 0; k < operands.depth; ++k) operands.left[i][k] = value(weights, column + k);
    }
    for (int j = 0; j < Min(kTileRows, rows.end - rows.first); ++j) {
      const std::byte* row = p.Input(matrix, rows.first + j);
      for (int k = 0; k < operands.depth; ++k) operands.right[k][j] = value(row, column + k);
    }
    emulator::MultiplyTile(float8 ? kHopperFloat8 : kHopperBFloat16, operands, sums);
  }
}

void MultiplyOneTile(const Product& p, int matrix, int feature, RowSpan rows) {
  float sums[16][8] = {};
  if (p.in.scales == nullptr) MultiplyColumns(p, matrix, feature, rows, 0, p.weights.columns, sums);
  for (int column = 0; p.in.scales != nullptr && column < p.weights.columns;
       column += kPartColumns) {
    float part[16][8] = {};
    MultiplyColumns(p, matrix, feature, rows, column, column + kPartColumns, part);
    for (int i = 0; i < kTileFeatures; ++i) {
      const float scale = *reinterpret_cast<float*>(p.weights.Scale(matrix, feature + i, column));
      for (int j = 0; j < Min(kTileRows, rows.end - rows.first); ++j) {
        sums[i][j] +=
            part[i][j] * scale * *p.InputScale(matrix, rows.first + j, column / kPartColumns);
      }
    }
  }
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    const float* upper = &sums[lane / 4][lane % 4 * 2];
    const float* lower = &sums[lane / 4 + 8][lane % 4 * 2];
    const Floats tile[1] = {{{upper[0], upper[1], lower[0], lower[1]}}};
    TileWriter(p, matrix, feature, lane).Write(rows, tile);
  }
}

// TANDEM_EMULATOR_PLANT lists kernels that misbehave, as in "64x32=wrong,128x256=hang". A kernel
// that is `wrong` is so in the last bit of one value.
void Misbehave(const std::string& tile, const Product& p) {
  const char* setting = std::getenv("TANDEM_EMULATOR_PLANT");
  const std::string planted = std::string(",").append(setting != nullptr ? setting : "");
  const auto has = [&](const char* fault) {
    return planted.find("," + tile + fault) != std::string::npos;
  };
  if (has("=wrong")) *reinterpret_cast<uint8_t*>(p.out.row(p.out.rows - 1)) ^= 1;
  if (has("=fault")) emulator::FaultTheDevice();
  while (has("=hang")) pause();
}

const char* MultiplyAll(const ProductCall& call, const std::string& tile, CUstream_st* stream) {
  return emulator::EnqueueLibraryWork(stream, [p = call.product, tile] {
    for (int matrix = 0; matrix < p.matrices; ++matrix) {
      const RowSpan rows = p.RowsOf(matrix);
      for (int feature = 0; feature < p.weights.stored_rows(); feature += kTileFeatures) {
        for (int row = rows.first; row < rows.end; row += kTileRows) {
          MultiplyOneTile(p, matrix, feature, {row, rows.end});
        }
      }
    }
    Misbehave(tile, p);
  });
}

// Our own fast kernels are stood in for by their portable twins.
const char* LaunchTwin(const void* twin, const LaunchShape& shape, void* params, CallPlace place) {
  Require(emulator::ChosenCard().architecture == 90, "the card is sm_90");
  cudaError_t result = cudaFuncSetAttribute(twin, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                            emulator::ChosenCard().max_shared_bytes);
  if (result == cudaSuccess) {
    result = cudaLaunchKernel(twin, dim3(shape.x, shape.y, shape.z), dim3(shape.threads), &params,
                              shape.shared_bytes, place.stream);
  }
  ++emulator::counts().library_calls;
  return result == cudaSuccess ? nullptr : cudaGetErrorString(result);
}

}  // namespace

template <int kFeatures, int kRows, bool kGrouped, bool kFloat8>
const char* Multiply(const void* call, CallPlace place) {
  const auto& arguments = *static_cast<const ProductCall*>(call);
  CheckArguments(arguments, kGrouped, kFloat8);
  return MultiplyAll(arguments, std::to_string(kFeatures) + "x" + std::to_string(kRows),
                     place.stream);
}

template const char* Multiply<64, 32, false, false>(const void*, CallPlace);
template const char* Multiply<64, 64, false, false>(const void*, CallPlace);
template const char* Multiply<64, 128, false, false>(const void*, CallPlace);
template const char* Multiply<64, 256, false, false>(const void*, CallPlace);
template const char* Multiply<128, 128, false, false>(const void*, CallPlace);
template const char* Multiply<128, 256, false, false>(const void*, CallPlace);
template const char* Multiply<128, 32, true, false>(const void*, CallPlace);
template const char* Multiply<128, 128, true, false>(const void*, CallPlace);
template const char* Multiply<128, 32, false, true>(const void*, CallPlace);
template const char* Multiply<128, 128, false, true>(const void*, CallPlace);
template const char* Multiply<128, 32, true, true>(const void*, CallPlace);
template const char* Multiply<128, 128, true, true>(const void*, CallPlace);

template <int kFeatures, int kRows>
const char* MultiplyByOwn(const void* call, CallPlace place) {
  Product p = static_cast<const ProductCall*>(call)->product;
  const bool codes = IsQuantized(p.weights.type);
  Require(p.in.planes == 1 && p.weights.planes == 1 && p.in.scales == nullptr,
          "operands are bfloat16");
  Require(codes || kRows < 256, "the largest tile widens");
  Require(!p.grouped() || p.grouping.batch_size <= kRows, "a batch fits a tile");
  const LaunchShape shape = {.x = TilingOf(Width::kWide).Blocks(p),
                             .threads = kProductThreads,
                             .shared_bytes = SharedBytes(Width::kWide, codes)};
  return LaunchTwin(WideKernelAddress(), shape, &p, place);
}

template const char* MultiplyByOwn<64, 32>(const void*, CallPlace);
template const char* MultiplyByOwn<64, 64>(const void*, CallPlace);
template const char* MultiplyByOwn<128, 128>(const void*, CallPlace);
template const char* MultiplyByOwn<128, 256>(const void*, CallPlace);

const char* Attend(const void* params, CallPlace place) {
  AttentionParams p = *static_cast<const AttentionParams*>(params);
  Require(HasWarpGroupKernel(p.layout.dim) && p.layout.planes == 1 && !p.layout.fp8,
          "heads are 64 or 128 bfloat16");
  Require(Aligned(p.qkv.data, 8) && Aligned(p.qkv.columns, 2), "queries are aligned pairs");
  Require(p.partials == nullptr && p.segments == 1, "keys are not split");
  Require(p.queries <= kMaxAttentionWarps * kWarpQueries, "an item fits a block");
  return LaunchTwin(AttentionKernelAddress(p.layout.dim, /*short_ranges=*/false),
                    p.Shape(kMaxAttentionWarps), &p, place);
}

}  // namespace tandem::cuda::hopper
