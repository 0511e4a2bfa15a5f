#pragma once

// What the readers of quantised tensors share: putting stored scales and zero points into a row as
// Backend::WriteRows takes it.

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "engine/checkpoint/quantization.h"
#include "engine/checkpoint/tensor_finder.h"
#include "kernels/formats/convert.h"

namespace tandem {

// How many groups of `size` cover `count` things. A size of 0 means all of them.
inline int64_t GroupCount(int64_t count, int size) {
  return size == 0 ? 1 : (count + size - 1) / size;
}

// Of a tensor of floats or of E8M0.
inline ScaleType ScaleTypeOf(const StoredTensor& scales) {
  if (scales.type == "F32") return ScaleType::kFloat32;
  if (scales.type == "F16") return ScaleType::kFloat16;
  return scales.type == "BF16" ? ScaleType::kBFloat16 : ScaleType::kE8M0;
}

// The stored group that holds the columns of a row's scale number `index`.
inline int StoredGroup(const QuantScheme& scheme, const MatrixShape& shape, int index) {
  return scheme.group_columns == 0 ? 0 : index * shape.scale_columns / scheme.group_columns;
}

// A tensor of scales, one for each stored group.
struct StoredScales {
  // Far above any real scale. FP8's kernels fold a factor of 2^120 into it, which must not
  // overflow.
  static constexpr float kBound = 256;

  // `stored` are the scales of the row's groups, side by side.
  absl::Status Write(const QuantScheme& scheme, const MatrixShape& shape, const std::byte* stored,
                     std::byte* row) const {
    const ScaleType stored_type = ScaleTypeOf(*tensor);
    const FactorLayout scales = shape.factor(kGroupScale);
    std::byte* to = row + shape.factor_start(kGroupScale);
    for (int i = 0; i < scales.count; ++i, to += SizeOf(scales.type)) {
      const float scale =
          LoadScale(stored_type, stored + StoredGroup(scheme, shape, i) * SizeOf(stored_type));
      if (!(std::abs(scale) < kBound)) {
        return finder->Refuse(name, " holds ", scale, "; a scale must be below ", kBound);
      }
      StoreScale(scale, scales.type, to);
    }
    return absl::OkStatus();
  }

  const TensorFinder* finder;
  std::string name;
  const StoredTensor* tensor;
};

// For DType::kInt4Zero. zero_of(group) is the code that stands for 0 in a stored group.
template <class ZeroOf>
void WriteZeroPoints(const QuantScheme& scheme, const MatrixShape& shape, ZeroOf zero_of,
                     std::byte* row) {
  std::byte* offsets = row + shape.factor_start(kGroupOffset);
  const int count = shape.scales_per_row();
  for (int i = 0; i < count; ++i) {
    const int steps = TraitsOf(shape.type).zero_code - zero_of(StoredGroup(scheme, shape, i));
    offsets[i] = static_cast<std::byte>(steps);
  }
}

}  // namespace tandem
