#pragma once

#include <cstddef>

#include "kernels/formats/weight_types.h"

namespace tandem {

enum class Precision {
  kFloat32,  // Activations and caches stay in float32.
  // Caches are bfloat16. A product may round its inputs to 16 bits, or to 8 if its weights have
  // integer levels.
  kBFloat16,
};

// The columns that usually share a scale. Codes of less than a byte come in runs of this many.
inline constexpr int kScaleGroup = 32;

// A view of [rows, columns] contiguous float32 values in a backend's memory.
struct Tensor {
  float* data = nullptr;
  int rows = 0;
  int columns = 0;
  // Each row starts with its values in bfloat16, and only products read them. See
  // Backend::AsOperand.
  bool operand = false;

  size_t size() const { return static_cast<size_t>(rows) * columns; }
  float* row(int index) const { return data + static_cast<size_t>(index) * columns; }
  Tensor Rows(int first, int count) const { return {row(first), count, columns, operand}; }
};

// Runs of `width` cover `count` things in order. The last ones are moved back to fit, and overlap.
constexpr int CoverStart(int run, int width, int count) {
  return run * width < count - width ? run * width : count - width;
}

// Owns a block of a backend's memory, which starts as zeros.
class Buffer {
 public:
  virtual ~Buffer() = default;
  virtual std::byte* data() const = 0;

  Tensor View(int rows, int columns) const {
    return {reinterpret_cast<float*>(data()), rows, columns};
  }
};

// How a gate g and a value u combine. By default that is g * sigmoid(g) * u.
struct Activation {
  float limit = 0;        // First, g is cut off above it, and u outside [-limit, limit].
  float gate_bound = 0;   // The factor g becomes gate_bound * tanh(g / gate_bound).
  float value_bound = 0;  // Likewise for u.
  float slope = 1;        // The sigmoid is that of slope * g + curve * g^3.
  float curve = 0;
  float value_offset = 0;  // Added to u last.
};

// GELU in its tanh form, times u: 1 + tanh(x) is 2 * sigmoid(2 * x).
inline constexpr Activation kGelu = {.slope = 1.5957691F, .curve = 0.07135482F};

// One factor of a quantised row: see weight_types.h.
struct FactorLayout {
  ScaleType type = ScaleType::kNone;
  int columns = 0;  // That share one number.
  int count = 0;    // Of numbers in a row; 0 if the type lacks this factor.

  size_t bytes() const { return static_cast<size_t>(count) * SizeOf(type); }
};

struct MatrixShape {
  int rows = 0;     // Output features.
  int columns = 0;  // Input features.
  DType type = DType::kFloat32;
  // The first half of the rows are gates and the second half values. A product with the matrix
  // gives their activation, and so has half as many features.
  bool gated = false;
  Activation activation;
  // So many matrices of this shape, one for each expert or head. Their rows are numbered through.
  // Backend::MatMul takes them as the blocks of a block-diagonal matrix: `in` is
  // [any, count * columns] and `out` is [any, count * outputs()], and there is no bias.
  int count = 1;
  // Of a quantised type: the columns that share a scale. In FP8 it is any multiple of kScaleGroup,
  // and with integer levels a power of two from the type's least_group to kBlockColumns.
  int scale_columns = kScaleGroup;
  ScaleType scale_type = ScaleType::kFloat32;  // If the type's traits leave that open.

  int outputs() const { return gated ? rows / 2 : rows; }

  FactorLayout factor(int index) const {
    const TypeTraits& traits = TraitsOf(type);
    const ScaleType number = traits.factors[index];
    const int block = traits.row_is_block ? columns : kBlockColumns;
    const int width = index < kBlockScale ? scale_columns : block;
    return {number == ScaleType::kAnyFloat ? scale_type : number, width,
            number == ScaleType::kNone ? 0 : (columns + width - 1) / width};
  }
  int scales_per_row() const { return factor(kGroupScale).count; }
  size_t scale_size() const { return SizeOf(factor(kGroupScale).type); }

  // A row, as Backend::WriteRows takes it, is its values or codes and then each of its factors in
  // turn. formats/codes.h has the order of the codes.
  size_t value_bytes() const {
    const size_t bits = TraitsOf(type).bits;
    if (bits >= 8) return columns * bits / 8;
    return (columns + kScaleGroup - 1) / kScaleGroup * (kScaleGroup * bits / 8);
  }
  size_t factor_start(int index) const {
    size_t start = value_bytes();
    for (int earlier = 0; earlier < index; ++earlier) start += factor(earlier).bytes();
    return start;
  }
  size_t row_bytes() const { return factor_start(kFactorCount); }

  // Whether a row of one matrix could be a row of the other.
  bool HasRowsLike(const MatrixShape& other) const {
    if (type != other.type || columns != other.columns) return false;
    return !IsQuantized(type) || (scale_columns == other.scale_columns &&
                                  factor(kGroupScale).type == other.factor(kGroupScale).type);
  }
};

// A weight matrix, in whatever layout its backend prefers.
class Matrix {
 public:
  explicit Matrix(const MatrixShape& shape) : shape_(shape) {}
  virtual ~Matrix() = default;

  const MatrixShape& shape() const { return shape_; }

 private:
  MatrixShape shape_;
};

}  // namespace tandem
