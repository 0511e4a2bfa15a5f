#include "kernels/cuda/products/narrow_launch.h"

#include <algorithm>

#include "kernels/cuda/products/tiling.h"

namespace tandem::cuda {
namespace {

constexpr Tiling kNarrowTiling = TilingOf(Width::kNarrow);

bool Overlap(const Tensor& a, const Tensor& b) {
  return a.data < b.row(b.rows) && b.data < a.row(a.rows);
}

// No product writes what it reads, so those that read the same rows are independent of each other
// unless they write to the same place.
bool CanRunBeside(const NarrowLaunch& launch, const Product& product) {
  if (launch.step_count > 0 || launch.product_count == NarrowLaunch::kMostProducts) return false;
  const auto independent = [&](const Product& other) {
    return !other.grouped() && !product.grouped() && other.in.data == product.in.data &&
           other.in.pitch == product.in.pitch && other.rows == product.rows &&
           !Overlap(other.out, product.out);
  };
  return std::all_of(launch.products, launch.products + launch.product_count, independent);
}

void AddProduct(const Product& product, NarrowLaunch& launch, LaunchShape& shape) {
  shape.x += kNarrowTiling.Blocks(product);
  shape.shared_bytes =
      std::max(shape.shared_bytes, SharedBytes(Width::kNarrow, IsQuantized(product.weights.type)));
  launch.end_blocks[launch.product_count] = shape.x;
  launch.products[launch.product_count++] = product;
}

}  // namespace

void LaunchNarrow(Context& context, const Product& product) {
  const auto join = [&](NarrowLaunch& launch, LaunchShape& shape) {
    if (!CanRunBeside(launch, product)) return false;
    AddProduct(product, launch, shape);
    return true;
  };
  if (context.stream.Amend<NarrowLaunch>(NarrowKernelAddress(), join)) return;
  NarrowLaunch launch = {.arrivals = context.arrivals};
  LaunchShape shape = {.x = 0, .threads = kProductThreads};
  AddProduct(product, launch, shape);
  context.stream.LaunchDependent(NarrowKernelAddress(), shape, launch);
}

bool JoinNarrowLaunch(Context& context, const AnyStep& step) {
  static_assert(kStepThreads == kProductThreads);
  const auto join = [&](NarrowLaunch& launch, LaunchShape& shape) {
    if (launch.step_count == NarrowLaunch::kMostSteps) return false;
    shape.shared_bytes = std::max(shape.shared_bytes, step.shared_bytes);
    launch.steps[launch.step_count++] = step;
    return true;
  };
  return step.items <= kMostFusedItems &&
         context.stream.Amend<NarrowLaunch>(NarrowKernelAddress(), join);
}

}  // namespace tandem::cuda
