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
using enum FastKernel::Weights;
using hopper::Multiply;
using hopper::MultiplyByOwn;

// A product's name gives a block's features and rows.
constexpr auto kHopperKernels = std::to_array<FastKernel>({
    {"cutlass_64x32", Kind::kProduct, Multiply<64, 32, false, false>},
    {"cutlass_64x64", Kind::kProduct, Multiply<64, 64, false, false>},
    {"cutlass_64x128", Kind::kProduct, Multiply<64, 128, false, false>},
    {"cutlass_64x256", Kind::kProduct, Multiply<64, 256, false, false>},
    {"cutlass_128x128", Kind::kProduct, Multiply<128, 128, false, false>},
    {"cutlass_128x256", Kind::kProduct, Multiply<128, 256, false, false>},
    {"cutlass_experts_128x32", Kind::kExperts, Multiply<128, 32, true, false>},
    {"cutlass_experts_128x128", Kind::kExperts, Multiply<128, 128, true, false>},
    {"cutlass_fp8_128x32", Kind::kProduct, Multiply<128, 32, false, true>, kFloat8Arithmetic},
    {"cutlass_fp8_128x128", Kind::kProduct, Multiply<128, 128, false, true>, kFloat8Arithmetic},
    {"cutlass_fp8_experts_128x32", Kind::kExperts, Multiply<128, 32, true, true>,
     kFloat8Arithmetic},
    {"cutlass_fp8_experts_128x128", Kind::kExperts, Multiply<128, 128, true, true>,
     kFloat8Arithmetic},
    {"wgmma_64x32", Kind::kProduct, MultiplyByOwn<64, 32>, kAnyButFloat8Arithmetic, true},
    {"wgmma_64x64", Kind::kProduct, MultiplyByOwn<64, 64>, kAnyButFloat8Arithmetic, true},
    {"wgmma_128x128", Kind::kProduct, MultiplyByOwn<128, 128>, kAnyButFloat8Arithmetic, true},
    {"wgmma_128x256", Kind::kProduct, MultiplyByOwn<128, 256>, kWidened, true},
    {"wgmma_experts", Kind::kExperts, hopper::MultiplyExpertsByOwn, kAnyButFloat8Arithmetic, true},
    {.name = "wgmma_attention", .kind = Kind::kAttention, .call = hopper::Attend, .own = true},
});

bool Serves(const FastKernel& kernel, const Context& context, const Operation& operation) {
  if (kernel.kind != operation.kind) return false;
  if (operation.kind == Kind::kAttention) {
    const KvLayout layout = KvLayout::For(operation.attention, context);
    return HasWarpGroupKernel(layout.dim) && !layout.fp8;
  }
  if (TakesFloat8Arithmetic(context, operation.matrix)) return kernel.weights == kFloat8Arithmetic;
  return kernel.weights == kAnyButFloat8Arithmetic ||
         kernel.weights == (IsQuantized(operation.matrix.type) ? kWidened : kSixteenBits);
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
    found.push_back({std::string(kernel.name), kernel.own, kernel.weights == kFloat8Arithmetic});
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

const FastKernel* KernelTable::Chosen(const Operation& operation, int rows) const {
  if (choices_.empty() || empty() || rows < LeastRows(operation)) return nullptr;
  const auto by_rows = choices_.find(operation.name());
  if (by_rows == choices_.end()) return nullptr;
  const auto next = by_rows->second.upper_bound(rows);
  if (next == by_rows->second.begin()) return nullptr;
  for (const FastKernel& kernel : kHopperKernels) {
    if (kernel.name == std::prev(next)->second && Serves(kernel, context_, operation)) {
      return &kernel;
    }
  }
  return nullptr;
}

}  // namespace tandem::cuda
