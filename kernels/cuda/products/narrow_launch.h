#pragma once

// With a few rows a launch costs as much as a small operation, so the narrow kernel does several:
// products of the same rows side by side, and then the row steps that follow them.

#include "kernels/cuda/products/product.h"
#include "kernels/cuda/steps/steps.h"

namespace tandem::cuda {

struct NarrowLaunch {
  static constexpr int kMostProducts = 3;
  static constexpr int kMostSteps = 8;

  int product_count;
  int step_count;
  int end_blocks[kMostProducts];  // Of each product, in the grid.
  int* arrivals;                  // For LastToArrive.
  Product products[kMostProducts];
  AnyStep steps[kMostSteps];
};

const void* NarrowKernelAddress();

// Joins the last command if it can.
void LaunchNarrow(Context& context, const Product& product);
// Returns whether the last command is a narrow launch that has taken the step on.
bool JoinNarrowLaunch(Context& context, const AnyStep& step);

}  // namespace tandem::cuda
