#include "engine/checkpoint/part.h"

#include <cstring>
#include <memory>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace tandem {
namespace {

// `rows` and `columns` are those of the tensor as it is stored.
TensorWindow WindowOf(const Part& part, Slice rows, int columns) {
  TensorWindow window = {.name = part.name,
                         .extents = {rows.whole, columns},
                         .first_row = int64_t{part.stack.first} * rows.whole + rows.first,
                         .rows = rows.count,
                         .columns = Slice::All(columns)};
  if (part.stack.whole > 0) window.extents.insert(window.extents.begin(), part.stack.whole);
  return window;
}

absl::StatusOr<StoredRows> OpenSpacedRows(WeightSource& source, const Part& part, int columns) {
  const size_t step = part.row_step;
  Slice spanned = part.rows;
  spanned.count = (part.rows.count - 1) * part.row_step + 1;
  ASSIGN_OR_RETURN(const StoredRows all, source.Open(WindowOf(part, spanned, columns)));
  StoredRows picked = all;
  picked.shape.rows = part.rows.count;
  picked.read = [all, step](int first, std::span<std::byte> out) -> absl::Status {
    const size_t row_bytes = all.shape.row_bytes();
    std::vector<std::byte> rows((out.size() - row_bytes) * step + row_bytes);
    RETURN_IF_ERROR(all.read(static_cast<int>(first * step), rows));
    for (size_t at = 0; at < out.size(); at += row_bytes) {
      std::memcpy(&out[at], &rows[at * step], row_bytes);
    }
    return absl::OkStatus();
  };
  return picked;
}

// A row of the part is a column of the stored matrix. `first` counts within the part.
template <size_t kValueBytes>
void CopyStoredColumns(const std::vector<std::byte>& stored, const Part& part, int first,
                       std::span<std::byte> out) {
  const size_t pitch = part.rows.whole * kValueBytes;
  const size_t columns = stored.size() / pitch;
  const size_t rows = out.size() / kValueBytes / columns;
  for (size_t column = 0; column < columns; ++column) {
    for (size_t row = 0; row < rows; ++row) {
      const size_t from = part.rows.first + (first + row) * part.row_step;
      std::memcpy(&out[(row * columns + column) * kValueBytes],
                  &stored[column * pitch + from * kValueBytes], kValueBytes);
    }
  }
}

absl::StatusOr<StoredRows> OpenTransposed(WeightSource& source, const Part& part, int columns) {
  ASSIGN_OR_RETURN(const StoredRows all,
                   source.Open(WindowOf(part, Slice::All(columns), part.rows.whole)));
  if (IsQuantized(all.shape.type)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "tensor ", part.name, " is quantised and stored transposed, which is not supported"));
  }
  StoredRows turned = all;
  turned.shape.rows = part.rows.count;
  turned.shape.columns = columns;
  // The whole matrix is held from the first read until the one that takes the last row.
  const auto stored = std::make_shared<std::vector<std::byte>>();
  turned.read = [all, part, stored, shape = turned.shape](
                    int first, std::span<std::byte> out) -> absl::Status {
    if (stored->empty()) {
      stored->resize(all.shape.rows * all.shape.row_bytes());
      RETURN_IF_ERROR(all.read(0, *stored));
    }
    const auto copy = SizeOf(shape.type) == 2 ? CopyStoredColumns<2> : CopyStoredColumns<4>;
    copy(*stored, part, first, out);
    if (first + out.size() / shape.row_bytes() == shape.rows) *stored = std::vector<std::byte>();
    return absl::OkStatus();
  };
  return turned;
}

}  // namespace

absl::StatusOr<StoredRows> OpenPart(WeightSource& source, const Part& part, int columns) {
  if (part.transposed) return OpenTransposed(source, part, columns);
  if (part.row_step > 1) return OpenSpacedRows(source, part, columns);
  return source.Open(WindowOf(part, part.rows, columns));
}

}  // namespace tandem
