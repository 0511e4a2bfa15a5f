#pragma once

#include <memory>
#include <span>
#include <vector>

#include "kernels/backend.h"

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
