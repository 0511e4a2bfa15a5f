#pragma once

#include <cstddef>

namespace tandem {

enum class DType { kFloat32, kFloat16, kBFloat16 };

enum class Precision {
  kFloat32,   // Activations and caches stay in float32.
  kBFloat16,  // Caches are bfloat16, and the inputs of a product may be rounded to it.
};

constexpr size_t SizeOf(DType type) { return type == DType::kFloat32 ? 4 : 2; }

// A view of [rows, columns] contiguous float32 values in a backend's memory.
struct Tensor {
  float* data = nullptr;
  int rows = 0;
  int columns = 0;

  size_t size() const { return static_cast<size_t>(rows) * columns; }
  float* row(int index) const { return data + static_cast<size_t>(index) * columns; }
  Tensor Rows(int first, int count) const { return {row(first), count, columns}; }
};

// Owns a block of a backend's memory, which starts as zeros.
class Buffer {
 public:
  virtual ~Buffer() = default;
  virtual std::byte* data() const = 0;

  Tensor View(int rows, int columns) const {
    return {reinterpret_cast<float*>(data()), rows, columns};
  }
};

struct MatrixShape {
  int rows = 0;     // Output features.
  int columns = 0;  // Input features.
  DType type = DType::kFloat32;
  // The first half of the rows are gates g and the second half values u. A product with the matrix
  // gives silu(g) * u, and so has half as many features.
  bool gated = false;

  int outputs() const { return gated ? rows / 2 : rows; }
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
