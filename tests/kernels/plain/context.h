#pragma once

#include <algorithm>
#include <cmath>
#include <memory>
#include <span>
#include <vector>

#include "kernels/backend.h"
#include "kernels/formats/convert.h"

namespace tandem::plain {

struct PlainMatrix : Matrix {
  explicit PlainMatrix(const MatrixShape& shape)
      : Matrix(shape), values(static_cast<size_t>(shape.count) * shape.rows * shape.columns) {}
  const float* row(int index) const { return &values[index * shape().columns]; }
  // One row times one matrix of the stack. `bias` may be null.
  void Apply(int matrix, const float* in, const float* bias, float* out) const;

  std::vector<float> values;
};

inline double Dot(const float* a, const float* b, int count) {
  double sum = 0;
  for (int i = 0; i < count; ++i) sum += double{a[i]} * b[i];
  return sum;
}

// The nearest E4M3 code, by trying all. Of two, the even one.
inline std::byte NearestFloat8(double value) {
  int best = 0;
  for (int code = 1; code < 0x7F; ++code) {
    const auto error = [&](int of) {
      return std::abs(Float8Value(std::byte(of)) - std::abs(value));
    };
    if (error(code) < error(best) || (error(code) == error(best) && code % 2 == 0)) best = code;
  }
  return std::byte(std::signbit(value) ? best | 0x80 : best);
}

// As an FP8 cache holds them.
inline void RoundAsCached(std::span<float> values) {
  double largest = 0;
  for (const float value : values) largest = std::max<double>(largest, std::abs(value));
  if (largest == 0) return;
  const double scale = std::exp2(std::ceil(std::log2(largest / 448)));
  for (float& value : values) value = Float8Value(NearestFloat8(value / scale)) * scale;
}

struct Place {
  std::span<const int32_t> pages;
  int position;
};

// What the plain backend shares with its families of operations.
struct Context {
  std::span<const RowRange> ranges;  // Of the current pass.
  std::vector<Place> places;         // [rows]
};

std::shared_ptr<ExpertOps> NewExpertOps(Context& context);
std::shared_ptr<HyperOps> NewHyperOps(Context& context);
std::shared_ptr<LatentOps> NewLatentOps(Context& context);
std::shared_ptr<RecurrentOps> NewRecurrentOps(Context& context);

}  // namespace tandem::plain
