#include "engine/checkpoint/int8.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "absl/log/check.h"

namespace tandem {
namespace {

using Group = std::array<float, kInt8ScaleColumns>;
using Codes = std::array<uint8_t, kInt8ScaleColumns>;

// Whole groups, and integer tricks for the largest value and for rounding, let these loops be
// vectorised. Returns the scale.
float Quantize(const Group& __restrict group, Codes& __restrict codes) {
  int32_t largest = 0;
  for (const float value : group)
    largest = std::max(largest, std::bit_cast<int32_t>(value) & INT32_MAX);
  const float scale = std::bit_cast<float>(largest) / 127;
  const float inverse = std::isnormal(scale) ? 1 / scale : 0;
  for (size_t i = 0; i < group.size(); ++i) {
    codes[i] = static_cast<uint8_t>(std::bit_cast<uint32_t>(group[i] * inverse + 0x1.8p23F));
  }
  return std::isfinite(scale) ? scale : NAN;
}

}  // namespace

void QuantizeRows(const MatrixShape& shape, std::span<const float> values,
                  std::span<std::byte> out) {
  CHECK_EQ(shape.scale_columns, kInt8ScaleColumns);
  for (size_t row = 0; row < values.size() / shape.columns; ++row) {
    std::byte* to = &out[row * shape.row_bytes()];
    std::byte* scales = to + shape.value_bytes();
    for (int first = 0; first < shape.columns; first += kInt8ScaleColumns) {
      const auto round = [&](auto count) {
        Group group = {};
        Codes codes;
        std::memcpy(group.data(), &values[row * shape.columns + first], count * sizeof(float));
        const float scale = Quantize(group, codes);
        std::memcpy(to + first, codes.data(), count);
        return scale;
      };
      // Copies of a constant size are much faster.
      const float scale = shape.columns - first < kInt8ScaleColumns
                              ? round(shape.columns - first)
                              : round(std::integral_constant<int, kInt8ScaleColumns>());
      std::memcpy(scales + first / kInt8ScaleColumns * sizeof(scale), &scale, sizeof(scale));
    }
  }
}

}  // namespace tandem
