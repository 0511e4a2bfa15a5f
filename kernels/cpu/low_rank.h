#pragma once

// An adapter's two thin products.

#include <cstddef>
#include <span>

#include "kernels/tensor.h"

namespace tandem::cpu {

// The rows that share one reading of an update's weights.
inline constexpr int kLowRankTileRows = 4;
// Column i of a factor goes to partial sum i % kLowRankSums, so that a lone row keeps so many
// multiply-adds in flight.
inline constexpr int kLowRankSums = 4;

// A or B, with vector lanes across its rows as in a PackedMatrix, but in panels of one vector,
// since a rank is often 16: [panels, columns / run, lanes, run]. The run is 1 in float32 and 2 in
// bfloat16. Rows and columns are padded with zeros, the latter to a multiple of kLowRankSums.
struct PackedFactor {
  const std::byte* data = nullptr;
  int rows = 0;
  int columns = 0;
};

struct PackedUpdate {
  int first_row = 0;
  float scale = 1;
  PackedFactor a;
  PackedFactor b;  // It follows `a` in memory, so that both are one stream.
};

// out[i] = B * (scale * A * in[i]), for up to kLowRankTileRows rows.
void MultiplyLowRank(const PackedUpdate& update, Precision precision,
                     std::span<const float* const> in, std::span<float* const> out);

}  // namespace tandem::cpu
