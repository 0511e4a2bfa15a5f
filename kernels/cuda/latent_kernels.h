#pragma once

// What the kernels of latent attention share.

#include <algorithm>

#include "kernels/cuda/codes.h"
#include "kernels/ops/latent_attention.h"

namespace tandem::cuda {

// Widths are padded with zeros to whole slices, the depth of one Mma.
inline constexpr int kSlice = 16;

// Of a row in shared memory. The extra values spread the rows over its banks.
TANDEM_HOST_DEVICE inline int SharedRowValues(int width) {
  return DivideUp(width, kSlice) * kSlice + 8;
}

TANDEM_DEVICE const int32_t* PageTableOf(const PassView& pass, int row) {
  return pass.pages + pass.RangeOf(row).first_page;
}

// Value `at` of an entry, or 0 past its end. With two planes the entry is float32.
TANDEM_DEVICE float EntryValue(const void* entry, int planes, int width, int at) {
  if (at >= width) return 0;
  return planes == 2 ? static_cast<const float*>(entry)[at]
                     : FirstOf(static_cast<const uint16_t*>(entry)[at]);
}

// The most entries that a row of the pass sees.
inline int MostVisible(const Context& context, const EntryCache& cache) {
  int most = 0;
  for (const RowRange& range : context.ranges) {
    most = std::max(most, cache.Visible(range.first_position + range.rows - 1));
  }
  return most;
}

void AttendToEntries(Context& context, const LatentAttendArgs& args);
void SelectEntries(Context& context, Heads queries, Heads weights, const EntryCache& keys,
                   Selection out);

}  // namespace tandem::cuda
