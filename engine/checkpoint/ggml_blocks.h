#pragma once

// The tensor types of ggml, in which GGUF files store their rows.

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/tensor.h"

namespace tandem {

// Such as "Q4_K", also for the types that are not supported; or else "type 99".
std::string GgmlTypeName(uint32_t type);

// The rows of one tensor: F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K, IQ4_NL or
// IQ4_XS. They convert without loss.
class GgmlRows {
 public:
  // Refuses any other type by name, and rows that are not whole blocks. Errors here and below
  // continue the words "tensor NAME ".
  static absl::StatusOr<GgmlRows> Of(uint32_t type, int columns);

  // What holds them in memory. Its `rows` is 0, for the caller to set.
  const MatrixShape& shape() const { return shape_; }
  // Of one row in the file.
  size_t stored_row_bytes() const { return stored_row_bytes_; }

  // From whole rows as the file stores them, to as many rows as Backend::WriteRows takes them, each
  // of shape().row_bytes(). The two must not overlap. It fails if a scale is not finite.
  absl::Status Convert(std::span<const std::byte> stored, std::span<std::byte> out) const;

 private:
  GgmlRows(uint32_t type, const MatrixShape& shape, size_t stored_row_bytes)
      : type_(type), shape_(shape), stored_row_bytes_(stored_row_bytes) {}

  uint32_t type_;
  MatrixShape shape_;
  size_t stored_row_bytes_;
};

}  // namespace tandem
