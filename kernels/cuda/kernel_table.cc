#include "kernels/cuda/kernel_table.h"

#include <array>
#include <fstream>
#include <string_view>

#include "kernels/cuda/attention/attention_kernel.h"
#include "kernels/cuda/hopper/calls.h"
#include "kernels/cuda/products/matmul.h"
#include "kernels/cuda/products/tiling.h"

namespace tandem::cuda {
namespace {

using Kind = Operation::Kind;

struct FastKernel {
  std::string_view name;
  Kind kind;
  LibraryCall call;
  bool float8 = false;
  bool experimental = false;
};

// A product's name gives a block's features and rows.
constexpr std::array kHopperKernels = {
    FastKernel{"cutlass_64x32", Kind::kProduct, hopper::Multiply<64, 32, false, false>},
    FastKernel{"cutlass_64x64", Kind::kProduct, hopper::Multiply<64, 64, false, false>},
    FastKernel{"cutlass_64x128", Kind::kProduct, hopper::Multiply<64, 128, false, false>},
    FastKernel{"cutlass_128x128", Kind::kProduct, hopper::Multiply<128, 128, false, false>},
    FastKernel{"cutlass_128x256", Kind::kProduct, hopper::Multiply<128, 256, false, false>},
    FastKernel{"cutlass_experts_128x32", Kind::kExperts, hopper::Multiply<128, 32, true, false>},
    FastKernel{"cutlass_experts_128x128", Kind::kExperts, hopper::Multiply<128, 128, true, false>},
    FastKernel{"cutlass_fp8_128x32", Kind::kProduct, hopper::Multiply<128, 32, false, true>, true},
    FastKernel{"cutlass_fp8_128x128", Kind::kProduct, hopper::Multiply<128, 128, false, true>,
               true},
    FastKernel{"cutlass_fp8_experts_128x32", Kind::kExperts, hopper::Multiply<128, 32, true, true>,
               true},
    FastKernel{"cutlass_fp8_experts_128x128", Kind::kExperts,
               hopper::Multiply<128, 128, true, true>, true},
    FastKernel{"wgmma_attention", Kind::kAttention, hopper::Attend, false, /*experimental=*/true},
};

bool Serves(const FastKernel& kernel, const Context& context, const Operation& operation) {
  if (kernel.kind != operation.kind) return false;
  if (operation.kind == Kind::kAttention) {
    return KvLayout::For(operation.attention, context).dim == kWarpGroupHeadDim;
  }
  if (kernel.float8) return TakesFloat8Arithmetic(context, operation.matrix);
  return !IsQuantized(operation.matrix.type);
}

}  // namespace

bool KernelTable::empty() const {
  return card_.architecture != kHopperArchitecture || context_.precision == Precision::kFloat32;
}

std::string KernelTable::platform() const {
  std::string driver;  // CUDA's own calls name only the newest CUDA that it runs.
  std::getline(std::ifstream("/proc/driver/nvidia/version"), driver);
  return absl::StrCat(card_.name, ", ", card_.multiprocessors, " multiprocessors, CUDA ",
                      card_.driver / 1000, ".", card_.driver % 1000 / 10,
                      driver.empty() ? "" : ", ", driver);
}

std::vector<FastKernelInfo> KernelTable::For(const Operation& operation) const {
  std::vector<FastKernelInfo> found;
  for (const FastKernel& kernel : kHopperKernels) {
    if (empty() || !Serves(kernel, context_, operation)) continue;
    found.push_back({std::string(kernel.name), kernel.experimental});
  }
  return found;
}

int KernelTable::LeastRows(const Operation& operation) const {
  if (operation.kind == Kind::kAttention) {
    return kMaxShortQueries / (operation.attention.heads / operation.attention.kv_heads) + 1;
  }
  if (TakesFloat8Arithmetic(context_, operation.matrix)) return 1;
  return TilingOf(Width::kNarrow).rows + 1;
}

LibraryCall KernelTable::Chosen(const Operation& operation, int rows) const {
  if (choices_.empty() || empty() || rows < LeastRows(operation)) return nullptr;
  const auto by_rows = choices_.find(operation.name());
  if (by_rows == choices_.end()) return nullptr;
  const auto next = by_rows->second.upper_bound(rows);
  if (next == by_rows->second.begin()) return nullptr;
  for (const FastKernel& kernel : kHopperKernels) {
    if (kernel.name == std::prev(next)->second && Serves(kernel, context_, operation)) {
      return kernel.call;
    }
  }
  return nullptr;
}

}  // namespace tandem::cuda
