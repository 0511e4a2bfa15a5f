#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/checkpoint/safetensors.h"
#include "kernels/backend.h"

namespace tandem {

// The part [first, first + count) of a dimension of size `whole` that one rank loads.
struct Slice {
  int whole = 0;
  int first = 0;
  int count = 0;

  static Slice All(int whole) { return {whole, 0, whole}; }
  // From heads to features, say.
  Slice Times(int size) const { return {whole * size, first * size, count * size}; }
};

// A tensor and the rows of it to load. Several are stacked so that one product serves them all.
struct Part {
  std::string name;
  Slice rows;
};

// Float32 values in a backend's memory. The default one is an empty tensor.
struct Vector {
  std::unique_ptr<Buffer> buffer;
  Tensor values;  // [1, size]
};

// Streams tensors from a checkpoint into a backend, a megabyte at a time.
class WeightLoader {
 public:
  // Matrices keep their stored type unless `matrix_type` is set.
  WeightLoader(const Checkpoint& checkpoint, Backend& backend, std::optional<DType> matrix_type)
      : checkpoint_(checkpoint), backend_(backend), matrix_type_(matrix_type) {}

  absl::StatusOr<std::unique_ptr<Matrix>> LoadMatrix(const std::vector<Part>& parts, Slice columns,
                                                     bool gated = false);
  absl::StatusOr<Vector> LoadVector(const std::vector<Part>& parts);

  // CRC-32C of every value loaded so far.
  uint32_t checksum() const { return checksum_; }

 private:
  // Returns the slice of each of `rows` rows as `type`, valid until the next call.
  absl::StatusOr<std::span<const std::byte>> ReadRows(const StoredTensor& tensor, int first_row,
                                                      int rows, Slice columns, DType type);

  const Checkpoint& checkpoint_;
  Backend& backend_;
  std::optional<DType> matrix_type_;
  std::vector<std::byte> stored_;
  std::vector<std::byte> converted_;
  uint32_t checksum_ = 0;
};

}  // namespace tandem
