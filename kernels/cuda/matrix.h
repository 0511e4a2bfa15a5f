#pragma once

#include <memory>

#include "kernels/cuda/context.h"
#include "kernels/token_map.h"

namespace tandem::cuda {

inline constexpr int kPanelRows = 32;    // Two tiles of 16 features.
inline constexpr int kSlabColumns = 32;  // Two steps of 16 columns.
inline constexpr int kSplits = 8;

// Weights laid out as the left operands of Mma, so that a warp loads them straight into registers:
// [panels, slabs, planes, 2 steps, 2 tiles, 32 lanes] of 16 bytes, padded with zeros.
//
// A sum does not mind which column is which, so lane t of each four holds columns 8t to 8t + 7 of a
// slab, four in each step. In a gated matrix a tile has eight gates and then their eight values.
//
// A quantised matrix keeps its codes: a lane has the eight columns of each of its four rows in
// turn. After all codes come the scales: [panels, groups of columns, 8 fours of lanes, their 4
// rows].
struct MatrixView {
  static constexpr int kFragments = 4;  // In one plane of one slab of a panel.

  std::byte* data;
  int outputs;
  int columns;
  int planes;  // That it is multiplied in. A quantised matrix stores one.
  bool gated;
  Activation activation;
  DType type;
  int scale_slabs;      // That share a scale.
  size_t scales_start;  // In bytes.
  size_t bytes;         // Of one matrix of the stack.

  TANDEM_HOST_DEVICE MatrixView At(int index) const {
    MatrixView one = *this;
    one.data += index * bytes;
    return one;
  }

  TANDEM_HOST_DEVICE int panels() const { return DivideUp(outputs, kPanelRows / (gated ? 2 : 1)); }
  TANDEM_HOST_DEVICE int slabs() const { return DivideUp(columns, kSlabColumns); }
  // The inner dimension is summed in kSplits parts of this many slabs, which are added in order.
  // That depends on the matrix alone, so every kernel gives the same bits.
  TANDEM_HOST_DEVICE int split_slabs() const { return DivideUp(slabs(), kSplits); }
  // In units of 16 bytes.
  TANDEM_HOST_DEVICE size_t Offset(int panel, int slab, int plane) const {
    const size_t index = static_cast<size_t>(panel) * slabs() + slab;
    if (IsQuantized(type)) return index * (HasByteCodes(type) ? 2 : 1) * 32;
    return (index * planes + plane) * kFragments * 32;
  }
  TANDEM_HOST_DEVICE int scale_size() const { return HasByteCodes(type) ? sizeof(float) : 1; }
  TANDEM_HOST_DEVICE std::byte* ScalesOf(int panel, int slab) const {
    const size_t group = panel * ((slabs() - 1) / scale_slabs + 1) + slab / scale_slabs;
    return data + scales_start + group * kPanelRows * scale_size();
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
                       .gated = shape.gated,
                       .activation = shape.activation,
                       .type = shape.type,
                       .scale_slabs = shape.scale_columns / kSlabColumns};
    view.scales_start = 16 * view.Offset(view.panels(), 0, 0);
    view.bytes = view.scales_start +
                 shape.scale_size() * shape.scales_per_row() * view.panels() * kPanelRows;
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
void MatMul(Context& context, Tensor in, const DeviceMatrix& weights, Tensor bias, Tensor out);

}  // namespace tandem::cuda
