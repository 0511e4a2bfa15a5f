#include "absl/log/check.h"
#include "kernels/cuda/products/matrix.h"

namespace tandem::cuda {

MatrixView DeviceMatrix::Layout(const MatrixShape& shape, const Context& context) {
  const bool exact = shape.type == DType::kBFloat16 || shape.type == DType::kMxFloat4;
  MatrixView view = {.bits = TraitsOf(shape.type).bits,
                     .outputs = shape.outputs(),
                     .columns = shape.columns,
                     .planes = exact ? 1 : context.planes(),
                     .type = shape.type,
                     .activation = shape.activation,
                     .gated = shape.gated};
  MatrixShape padded = shape;
  padded.columns = DivideUp(shape.columns, kSlabColumns) * kSlabColumns;
  const size_t rows = view.stored_rows();
  if (!IsQuantized(shape.type)) {
    view.pitch = 2 * padded.columns;
    view.bytes = view.planes * rows * view.pitch;
    return view;
  }

  constexpr int kCopyBytes = 16;
  view.pitch = DivideUp(static_cast<int>(padded.value_bytes()), kCopyBytes) * kCopyBytes;
  view.bytes = rows * view.pitch;
  uint8_t staged = 0;
  for (int index = 0; index < kFactorCount; ++index) {
    const FactorLayout factor = padded.factor(index);
    const uint8_t size = SizeOf(factor.type);
    view.factors[index] = {view.bytes, factor.columns, factor.type, size, staged};
    view.bytes += rows * factor.bytes();
    staged += size * DivideUp(kSlabColumns, factor.columns);
  }
  CHECK_LE(staged, kSlabFactorBytes);
  return view;
}

}  // namespace tandem::cuda
