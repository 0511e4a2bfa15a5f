#pragma once

#include <memory>

#include "kernels/cuda/context.h"
#include "kernels/token_map.h"

namespace tandem::cuda {

inline constexpr int kTileFeatures = 16;  // The stored rows that one Mma takes.
inline constexpr int kPanelRows = 32;     // Stored rows come in multiples of this,
inline constexpr int kSlabColumns = 32;   // and columns in multiples of this.

// Weights row by row, as a library takes them: [planes, stored_rows(), pitch bytes], padded with
// zeros. In a gated matrix each 16 stored rows are eight gates and then their eight values, so that
// the lane which sums a gate also sums its value.
//
// A quantised matrix keeps its codes, in one plane. After them come the scales:
// [groups of columns, stored_rows()].
struct MatrixView {
  std::byte* data;
  size_t scales_start;  // In bytes.
  size_t bytes;         // Of one matrix of the stack.
  int outputs;
  int columns;
  int pitch;
  int planes;  // That it is multiplied in.
  int scale_columns;
  DType type;
  Activation activation;
  bool gated;

  TANDEM_HOST_DEVICE int stored_rows() const {
    return DivideUp(gated ? 2 * outputs : outputs, kPanelRows) * kPanelRows;
  }
  TANDEM_HOST_DEVICE int value_bits() const {
    if (!IsQuantized(type)) return 16;
    return HasByteCodes(type) ? 8 : 4;
  }
  TANDEM_HOST_DEVICE int scale_size() const { return HasByteCodes(type) ? sizeof(float) : 1; }

  TANDEM_HOST_DEVICE std::byte* Row(int matrix, int stored_row, int plane = 0) const {
    return data + matrix * bytes +
           (static_cast<size_t>(plane) * stored_rows() + stored_row) * pitch;
  }
  TANDEM_HOST_DEVICE std::byte* Scale(int matrix, int stored_row, int column) const {
    const size_t index = static_cast<size_t>(column / scale_columns) * stored_rows() + stored_row;
    return data + matrix * bytes + scales_start + index * scale_size();
  }
};

class DeviceMatrix : public Matrix {
 public:
  // The view, still without its data, that a matrix of this shape gets. Weights are rounded to
  // bfloat16 unless the precision is float32.
  static MatrixView Layout(const MatrixShape& shape, const Context& context) {
    const bool exact = shape.type == DType::kBFloat16 || shape.type == DType::kMxFloat4;
    MatrixView view = {.outputs = shape.outputs(),
                       .columns = shape.columns,
                       .planes = exact ? 1 : context.planes(),
                       .scale_columns = shape.scale_columns,
                       .type = shape.type,
                       .activation = shape.activation,
                       .gated = shape.gated};
    view.pitch = DivideUp(shape.columns, kSlabColumns) * (kSlabColumns * view.value_bits() / 8);
    const size_t rows = view.stored_rows();
    view.scales_start = (IsQuantized(shape.type) ? 1 : view.planes) * rows * view.pitch;
    view.bytes = view.scales_start + shape.scale_size() * shape.scales_per_row() * rows;
    return view;
  }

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
