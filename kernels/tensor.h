#pragma once

#include <cstddef>

namespace tandem {

enum class DType {
  kFloat32,
  kFloat16,
  kBFloat16,
  // The quantised types, for matrices only. A row is its codes followed by its scales.
  kFloat8,    // E4M3 codes, none of them NaN, and float32 scales.
  kMxFloat4,  // E2M1 codes, the even column in the low nibble, and E8M0 scales.
  kInt8,      // Codes from -127 to 127, and float32 scales for at most 256 columns each.
};

enum class Precision {
  kFloat32,  // Activations and caches stay in float32.
  // Caches are bfloat16. A product may round its inputs to 16 bits, or to 8 if its weights are
  // int8.
  kBFloat16,
};

// With float32 scales.
constexpr bool HasByteCodes(DType type) { return type == DType::kFloat8 || type == DType::kInt8; }
constexpr bool IsQuantized(DType type) { return HasByteCodes(type) || type == DType::kMxFloat4; }

// Of one value of a type that is not quantised.
constexpr size_t SizeOf(DType type) { return type == DType::kFloat32 ? 4 : 2; }

// The columns that share a scale: exactly this many in MXFP4, and otherwise a multiple of it.
inline constexpr int kScaleGroup = 32;

constexpr const char* NameOf(DType type) {
  switch (type) {
    case DType::kFloat32:
      return "f32";
    case DType::kFloat16:
      return "f16";
    case DType::kBFloat16:
      return "bf16";
    case DType::kFloat8:
      return "fp8";
    case DType::kMxFloat4:
      return "mxfp4";
    case DType::kInt8:
      return "int8";
  }
  return "";
}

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
  int scale_columns = kScaleGroup;  // Of a quantised type: the columns that share a scale.

  int outputs() const { return gated ? rows / 2 : rows; }
  int scales_per_row() const {
    return IsQuantized(type) ? (columns + scale_columns - 1) / scale_columns : 0;
  }
  // Of one row, less its scales.
  size_t value_bytes() const {
    if (!IsQuantized(type)) return columns * SizeOf(type);
    return HasByteCodes(type) ? columns : columns / 2;
  }
  size_t scale_size() const { return HasByteCodes(type) ? sizeof(float) : 1; }
  // Of one row, as Backend::WriteRows takes it.
  size_t row_bytes() const { return value_bytes() + scales_per_row() * scale_size(); }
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
