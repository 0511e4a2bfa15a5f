#pragma once

#include <memory>

#include "kernels/cuda/context.h"

namespace tandem::cuda {

inline constexpr int kPanelRows = 32;    // Two tiles of 16 features.
inline constexpr int kSlabColumns = 32;  // Two steps of 16 columns.
inline constexpr int kSplits = 8;

// Weights laid out as the left operands of Mma, so that a warp loads them straight into registers:
// [panels, slabs, planes, 2 steps, 2 tiles, 32 lanes] of 16 bytes, padded with zeros.
//
// A sum does not mind which column is which, so lane t of each four holds columns 8t to 8t + 7 of a
// slab, four in each step. In a gated matrix a tile has eight gates and then their eight values.
struct MatrixView {
  static constexpr int kFragments = 4;  // In one plane of one slab of a panel.

  std::byte* data;
  int outputs;
  int columns;
  int planes;
  bool gated;

  TANDEM_HOST_DEVICE int panels() const { return DivideUp(outputs, kPanelRows / (gated ? 2 : 1)); }
  TANDEM_HOST_DEVICE int slabs() const { return DivideUp(columns, kSlabColumns); }
  // The inner dimension is summed in kSplits parts of this many slabs, which are added in order.
  // That depends on the matrix alone, so every kernel gives the same bits.
  TANDEM_HOST_DEVICE int split_slabs() const { return DivideUp(slabs(), kSplits); }
  // In units of 16 bytes.
  TANDEM_HOST_DEVICE size_t Offset(int panel, int slab, int plane) const {
    return ((static_cast<size_t>(panel) * slabs() + slab) * planes + plane) * kFragments * 32;
  }
  size_t bytes() const { return 16 * Offset(panels(), 0, 0); }
};

class DeviceMatrix : public Matrix {
 public:
  // The view, still without its data, that a matrix of this shape gets. Weights are rounded to
  // bfloat16 unless the precision is float32.
  static MatrixView Layout(const MatrixShape& shape, const Context& context) {
    return {nullptr, shape.outputs(), shape.columns,
            shape.type == DType::kBFloat16 ? 1 : context.planes(), shape.gated};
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
void Embed(Context& context, const DeviceMatrix& table, const int32_t* tokens, Tensor out);
void MatMul(Context& context, Tensor in, const DeviceMatrix& weights, Tensor bias, Tensor out);

}  // namespace tandem::cuda
