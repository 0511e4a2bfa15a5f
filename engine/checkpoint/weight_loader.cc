#include "engine/checkpoint/weight_loader.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "engine/checkpoint/finite.h"
#include "engine/checkpoint/int4.h"
#include "engine/checkpoint/int8.h"
#include "kernels/formats/convert.h"

namespace tandem {
namespace {

constexpr size_t kChunkBytes = 1 << 20;
constexpr int kChunkRowMultiple = 64;
constexpr int64_t kMaxRows = 1 << 30;

int ChunkRows(const MatrixShape& shape) {
  return kChunkRowMultiple * std::max<int>(1, kChunkBytes / shape.row_bytes() / kChunkRowMultiple);
}

void AppendRows(const MatrixShape& shape, std::span<const std::byte> rows,
                std::vector<float>& values) {
  const size_t first = values.size();
  values.resize(first + rows.size() / shape.row_bytes() * shape.columns);
  float* to = values.data() + first;
  if (shape.type == DType::kBFloat16) {  // Nearly all that is quantised at load, so worth a loop.
    size_t at = 0;
    // The compiler vectorises only loops of a fixed length.
    for (std::array<uint16_t, 32> block; at + sizeof(block) <= rows.size(); at += sizeof(block)) {
      std::memcpy(block.data(), &rows[at], sizeof(block));
      for (const uint32_t half : block) *to++ = std::bit_cast<float>(half << 16);
    }
    for (; at < rows.size(); at += 2) *to++ = LoadValue(DType::kBFloat16, &rows[at]);
    return;
  }
  for (size_t at = 0; at < rows.size(); at += shape.row_bytes(), to += shape.columns) {
    WidenRow(shape, &rows[at], to);
  }
}

}  // namespace

std::string WeightLoader::Spelling(std::initializer_list<std::string> names) const {
  const auto* found = std::ranges::find_if(names, [&](const auto& name) { return Has(name); });
  return found == names.end() ? *names.begin() : *found;
}

absl::StatusOr<std::unique_ptr<Matrix>> WeightLoader::LoadMatrix(const std::vector<Part>& parts,
                                                                 int columns,
                                                                 const MatrixOptions& options) {
  std::vector<StoredRows> stored;
  int64_t rows = 0;
  for (const Part& part : parts) {
    CountParameters(static_cast<uint64_t>(part.rows.count) * columns);
    ASSIGN_OR_RETURN(StoredRows opened, OpenPart(source_, part, columns));
    stored.push_back(Watched(std::move(opened), part.name));
    rows += part.rows.count;
  }
  if (rows > kMaxRows) {
    return absl::InvalidArgumentError(absl::StrCat(parts[0].name, " is in a matrix of ", rows,
                                                   " rows; at most ", kMaxRows, " are supported"));
  }
  MatrixShape shape = stored[0].shape;
  shape.rows = rows / options.count;
  shape.gated = options.gated;
  shape.activation = options.activation;
  shape.count = options.count;
  if (options.transposed) std::swap(shape.rows, shape.columns);
  const auto differs = [&](const StoredRows& part) {
    return !part.shape.HasRowsLike(stored[0].shape);
  };
  if (std::ranges::any_of(stored, differs) || (options.transposed && IsQuantized(shape.type))) {
    shape.type = DType::kFloat32;  // It holds any of them exactly.
  }
  if (!IsQuantized(shape.type) && !options.exact) {
    shape.type = options_.matrix_type.value_or(shape.type);
    if (shape.type == DType::kInt4K) shape.type = options.for_int4;
    shape.scale_columns = shape.type == DType::kInt8 ? kInt8ScaleColumns : kScaleGroup;
    shape.scale_type = ScaleType::kFloat32;
  }
  if (!options.exact) matrix_types_.insert(shape.type);

  ASSIGN_OR_RETURN(std::unique_ptr<Matrix> matrix, NewMatrix(shape));
  if (only_counts()) return matrix;
  if (options.transposed) {
    RETURN_IF_ERROR(Transpose(stored, *matrix));
    return matrix;
  }
  int written = 0;
  for (const StoredRows& part : stored) {
    RETURN_IF_ERROR(Stream(part, *matrix, written));
    written += part.shape.rows;
  }
  return matrix;
}

absl::StatusOr<std::vector<std::vector<Part>>> WeightLoader::CutByType(
    const std::vector<Part>& parts, int columns) {
  std::vector<std::vector<Part>> runs;
  MatrixShape last;
  for (const Part& part : parts) {
    ASSIGN_OR_RETURN(const StoredRows stored, OpenPart(source_, part, columns));
    const bool quantized = IsQuantized(stored.shape.type) || IsQuantized(last.type);
    if (runs.empty() || (quantized && !stored.shape.HasRowsLike(last))) runs.emplace_back();
    runs.back().push_back(part);
    last = stored.shape;
  }
  return runs;
}

absl::StatusOr<Vector> WeightLoader::LoadVector(const std::vector<Part>& parts) {
  std::vector<float> values;
  for (const Part& part : parts) {
    ASSIGN_OR_RETURN(const StoredRows stored,
                     Open({part.name, {part.rows.whole}, 0, 1, part.rows}));
    RETURN_IF_ERROR(AppendWidened(stored, values));
  }
  return MakeVector(values);
}

absl::StatusOr<std::vector<float>> WeightLoader::ReadFloats(const std::string& name,
                                                            const Extents& extents) {
  const int columns = extents.back();
  const int rows = ElementCount(extents) / columns;
  ASSIGN_OR_RETURN(const StoredRows stored, Open({name, extents, 0, rows, Slice::All(columns)}));
  std::vector<float> values;
  RETURN_IF_ERROR(AppendWidened(stored, values));
  return values;
}

absl::StatusOr<std::vector<float>> WeightLoader::ReadIndices(const std::string& name,
                                                             const Extents& extents, int end) {
  ASSIGN_OR_RETURN(const std::vector<int64_t> indices, source_.ReadIndices(name, extents, end));
  CountParameters(indices.size());
  return std::vector<float>(indices.begin(), indices.end());
}

absl::StatusOr<std::unique_ptr<Matrix>> WeightLoader::MakeMatrix(const MatrixShape& shape,
                                                                 std::span<const float> values) {
  ASSIGN_OR_RETURN(std::unique_ptr<Matrix> matrix, NewMatrix(shape));
  if (!only_counts()) Write(values, *matrix, 0);
  return matrix;
}

absl::StatusOr<Vector> WeightLoader::MakeVector(std::span<const float> values) {
  totals_.bytes += values.size_bytes();
  Vector vector = {.values = {nullptr, 1, static_cast<int>(values.size())}};
  if (only_counts()) return vector;
  ASSIGN_OR_RETURN(vector.buffer, backend_.Allocate(values.size_bytes()));
  vector.values = vector.buffer->View(1, values.size());
  backend_.Upload(values, vector.values);
  return vector;
}

absl::StatusOr<Vector> WeightLoader::MakeCommonVector(std::span<const float> values) {
  const bool held = std::exchange(holds_, true);
  absl::StatusOr<Vector> vector = MakeVector(values);
  holds_ = held;
  return vector;
}

void WeightLoader::CountParameters(uint64_t values) {
  totals_.parameters += values;
  if (options_.on_read && !only_counts()) options_.on_read(values);
}

absl::StatusOr<StoredRows> WeightLoader::Open(const TensorWindow& window) {
  CountParameters(static_cast<uint64_t>(window.rows) * window.columns.count);
  ASSIGN_OR_RETURN(StoredRows stored, source_.Open(window));
  return Watched(std::move(stored), window.name);
}

StoredRows WeightLoader::Watched(StoredRows stored, const std::string& name) const {
  if (!options_.finite_only || IsQuantized(stored.shape.type)) return stored;
  return {stored.shape, [stored, name](int first, std::span<std::byte> out) -> absl::Status {
            RETURN_IF_ERROR(stored.read(first, out));
            if (AllFinite(stored.shape.type, out)) return absl::OkStatus();
            return absl::InvalidArgumentError(
                absl::StrCat("tensor ", name, " holds a NaN or an infinity"));
          }};
}

absl::StatusOr<std::unique_ptr<Matrix>> WeightLoader::NewMatrix(const MatrixShape& shape) {
  totals_.bytes += shape.row_bytes() * shape.rows * shape.count;
  if (only_counts()) return std::make_unique<Matrix>(shape);
  return backend_.NewMatrix(shape);
}

absl::StatusOr<std::span<const std::byte>> WeightLoader::ReadChunk(const StoredRows& stored,
                                                                   int first) {
  const size_t bytes =
      std::min(ChunkRows(stored.shape), stored.shape.rows - first) * stored.shape.row_bytes();
  if (chunk_.size() < bytes) chunk_.resize(bytes);
  const std::span<std::byte> chunk(chunk_.data(), bytes);
  RETURN_IF_ERROR(stored.read(first, chunk));
  return chunk;
}

absl::Status WeightLoader::AppendWidened(const StoredRows& stored, std::vector<float>& values) {
  if (only_counts()) {
    values.resize(values.size() + static_cast<size_t>(stored.shape.rows) * stored.shape.columns);
    return absl::OkStatus();
  }
  for (int row = 0; row < stored.shape.rows; row += ChunkRows(stored.shape)) {
    ASSIGN_OR_RETURN(const std::span<const std::byte> chunk, ReadChunk(stored, row));
    AppendRows(stored.shape, chunk, values);
  }
  return absl::OkStatus();
}

absl::Status WeightLoader::Stream(const StoredRows& stored, Matrix& matrix, int first_row) {
  std::vector<float> values;
  for (int row = 0; row < stored.shape.rows; row += ChunkRows(stored.shape)) {
    ASSIGN_OR_RETURN(const std::span<const std::byte> chunk, ReadChunk(stored, row));
    if (stored.shape.HasRowsLike(matrix.shape())) {
      backend_.WriteRows(matrix, first_row + row, chunk);
    } else {
      values.clear();
      AppendRows(stored.shape, chunk, values);
      Write(values, matrix, first_row + row);
    }
  }
  return absl::OkStatus();
}

absl::Status WeightLoader::Transpose(std::span<const StoredRows> parts, Matrix& matrix) {
  std::vector<float> values;
  for (const StoredRows& part : parts) RETURN_IF_ERROR(AppendWidened(part, values));
  const size_t rows = matrix.shape().rows;
  const size_t columns = matrix.shape().columns;
  std::vector<float> turned(rows * columns);
  for (int index = 0; index < matrix.shape().count; ++index) {
    const float* from = &values[index * turned.size()];
    for (size_t column = 0; column < columns; ++column) {
      for (size_t row = 0; row < rows; ++row) turned[row * columns + column] = *from++;
    }
    Write(turned, matrix, index * rows);
  }
  return absl::OkStatus();
}

void WeightLoader::Write(std::span<const float> values, Matrix& matrix, int first_row) {
  const MatrixShape& shape = matrix.shape();
  std::vector<std::byte> bytes(values.size() / shape.columns * shape.row_bytes());
  if (shape.type == DType::kInt8) {
    QuantizeRows(shape, values, bytes);
  } else if (IsQuantized(shape.type)) {
    QuantizeRowsByFitting(shape, values, bytes);
  } else {
    const size_t size = SizeOf(shape.type);
    for (size_t i = 0; i < values.size(); ++i) StoreValue(values[i], shape.type, &bytes[i * size]);
  }
  backend_.WriteRows(matrix, first_row, bytes);
}

}  // namespace tandem
