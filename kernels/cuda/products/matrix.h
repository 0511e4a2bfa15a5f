#pragma once

#include <memory>

#include "kernels/cuda/context.h"
#include "kernels/token_map.h"

namespace tandem::cuda {

inline constexpr int kTileFeatures = 16;  // The stored rows that one Mma takes.
inline constexpr int kPanelRows = 32;     // Stored rows come in multiples of this,
inline constexpr int kSlabColumns = 32;   // and columns in multiples of this.

// Where a quantised matrix keeps one of its factors: [groups of columns, stored_rows()].
struct FactorView {
  size_t start;  // In bytes.
  int columns;   // That share a number.
  ScaleType type;
  uint8_t size;    // Of a number; 0 if the matrix lacks this factor.
  uint8_t staged;  // The bytes of one feature's earlier factors, for one slab.
};

// At most this many bytes of factors bear on one slab of one feature.
inline constexpr int kSlabFactorBytes = 8;

// Weights row by row, as a library takes them: [planes, stored_rows(), pitch bytes], padded with
// zeros. In a gated matrix each 16 stored rows are eight gates and then their eight values, so that
// the lane which sums a gate also sums its value.
//
// A quantised matrix keeps each row's codes as Backend::WriteRows takes them, in one plane. After
// all the codes come the factors.
struct MatrixView {
  std::byte* data;
  size_t bytes;  // Of one matrix of the stack.
  FactorView factors[kFactorCount];
  int bits;  // Of a code.
  int outputs;
  int columns;
  int pitch;
  int planes;  // That it is multiplied in.
  DType type;
  Activation activation;
  bool gated;

  TANDEM_HOST_DEVICE int stored_rows() const {
    return DivideUp(gated ? 2 * outputs : outputs, kPanelRows) * kPanelRows;
  }

  TANDEM_HOST_DEVICE std::byte* Row(int matrix, int stored_row, int plane = 0) const {
    return data + matrix * bytes +
           (static_cast<size_t>(plane) * stored_rows() + stored_row) * pitch;
  }
  TANDEM_HOST_DEVICE std::byte* Scale(int matrix, int stored_row, int column,
                                      int factor = kGroupScale) const {
    const FactorView& view = factors[factor];
    const size_t index = static_cast<size_t>(column / view.columns) * stored_rows() + stored_row;
    return data + matrix * bytes + view.start + index * view.size;
  }
};

class DeviceMatrix : public Matrix {
 public:
  // The view, still without its data, that a matrix of this shape gets. Weights are rounded to
  // bfloat16 unless the precision is float32.
  static MatrixView Layout(const MatrixShape& shape, const Context& context);

  DeviceMatrix(const MatrixShape& shape, const MatrixView& layout, std::unique_ptr<Buffer> buffer)
      : Matrix(shape), buffer_(std::move(buffer)), view_(layout) {
    view_.data = buffer_->data();
  }

  const MatrixView& view() const { return view_; }

 private:
  std::unique_ptr<Buffer> buffer_;
  MatrixView view_;
};

// `values` and `tokens` are on the device.
void WriteRows(Context& context, const DeviceMatrix& matrix, int first_row, int rows,
               const std::byte* values);
void Embed(Context& context, const DeviceMatrix& table, const TokenId* tokens, const TokenMap& map,
           Tensor out);

}  // namespace tandem::cuda
