#include "engine/checkpoint/weight_loader.h"

#include <algorithm>
#include <cstring>

#include "absl/crc/crc32c.h"
#include "absl/status/status_macros.h"
#include "kernels/convert.h"

namespace tandem {
namespace {

constexpr int kChunkValues = 512 << 10;

}  // namespace

absl::StatusOr<std::span<const std::byte>> WeightLoader::ReadRows(const StoredTensor& tensor,
                                                                  int first_row, int rows,
                                                                  Slice columns, DType type) {
  const size_t size = SizeOf(tensor.type);
  const size_t values = static_cast<size_t>(rows) * columns.count;
  stored_.resize(values * size);
  const int reads = columns.count == columns.whole ? 1 : rows;
  const size_t read_bytes = stored_.size() / reads;
  for (int64_t read = 0; read < reads; ++read) {
    RETURN_IF_ERROR(tensor.Read(((first_row + read) * columns.whole + columns.first) * size,
                                std::span(stored_).subspan(read * read_bytes, read_bytes)));
  }
  if (type != tensor.type) {
    converted_.resize(values * SizeOf(type));
    for (size_t i = 0; i < values; ++i) {
      StoreValue(LoadValue(tensor.type, &stored_[i * size]), type, &converted_[i * SizeOf(type)]);
    }
  }
  const std::vector<std::byte>& result = type == tensor.type ? stored_ : converted_;
  checksum_ = static_cast<uint32_t>(absl::ExtendCrc32c(
      absl::crc32c_t{checksum_}, {reinterpret_cast<const char*>(result.data()), result.size()}));
  return result;
}

absl::StatusOr<std::unique_ptr<Matrix>> WeightLoader::LoadMatrix(const std::vector<Part>& parts,
                                                                 Slice columns, bool gated) {
  MatrixShape shape = {.columns = columns.count, .gated = gated};
  std::vector<StoredTensor> tensors;
  for (const Part& part : parts) {
    ASSIGN_OR_RETURN(const StoredTensor tensor,
                     checkpoint_.Find(part.name, {part.rows.whole, columns.whole}));
    // Float32 holds any mix of types exactly.
    shape.type = tensors.empty() || tensor.type == shape.type ? tensor.type : DType::kFloat32;
    shape.rows += part.rows.count;
    tensors.push_back(tensor);
  }
  shape.type = matrix_type_.value_or(shape.type);
  ASSIGN_OR_RETURN(std::unique_ptr<Matrix> matrix, backend_.NewMatrix(shape));

  const int chunk_rows = std::max(64, kChunkValues / columns.count / 64 * 64);
  int written = 0;
  for (size_t i = 0; i < parts.size(); ++i) {
    const Slice& slice = parts[i].rows;
    for (int row = 0; row < slice.count; row += chunk_rows) {
      const int rows = std::min(chunk_rows, slice.count - row);
      ASSIGN_OR_RETURN(const auto values,
                       ReadRows(tensors[i], slice.first + row, rows, columns, shape.type));
      backend_.WriteRows(*matrix, written, values);
      written += rows;
    }
  }
  return matrix;
}

absl::StatusOr<Vector> WeightLoader::LoadVector(const std::vector<Part>& parts) {
  std::vector<float> values;
  for (const Part& part : parts) {
    ASSIGN_OR_RETURN(const StoredTensor tensor, checkpoint_.Find(part.name, {part.rows.whole}));
    ASSIGN_OR_RETURN(const auto bytes, ReadRows(tensor, 0, 1, part.rows, DType::kFloat32));
    values.resize(values.size() + part.rows.count);
    std::memcpy(&values[values.size() - part.rows.count], bytes.data(), bytes.size());
  }
  Vector vector;
  ASSIGN_OR_RETURN(vector.buffer, backend_.Allocate(values.size() * sizeof(float)));
  vector.values = vector.buffer->View(1, values.size());
  backend_.Upload(values, vector.values);
  return vector;
}

}  // namespace tandem
