#include "absl/log/check.h"
#include "kernels/cuda/products/matrix.h"

namespace tandem::cuda {
namespace {

LevelCoding CodingOf(const TypeTraits& traits) {
  LevelCoding coding = {.bits = traits.bits, .zero = traits.zero_code};
  if (traits.table == nullptr) return coding;
  coding.has_table = true;
  coding.zero = 128;
  for (size_t code = 0; code < traits.table->size(); ++code) {
    const uint64_t byte = (*traits.table)[code] + coding.zero;
    coding.table[code / 8] |= byte << code % 8 * 8;
  }
  return coding;
}

}  // namespace

MatrixView DeviceMatrix::Layout(const MatrixShape& shape, const Context& context) {
  const bool exact = shape.type == DType::kBFloat16 || shape.type == DType::kMxFloat4;
  const TypeTraits& traits = TraitsOf(shape.type);
  MatrixView view = {.coding = CodingOf(traits),
                     .outputs = shape.outputs(),
                     .columns = shape.columns,
                     .planes = exact ? 1 : context.planes(),
                     .type = shape.type,
                     .activation = shape.activation,
                     .gated = shape.gated,
                     .offset_in_steps = traits.offset_in_steps};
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
