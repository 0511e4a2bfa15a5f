#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/paged_cache.h"
#include "kernels/tensor.h"
#include "proto/contract/row.h"

namespace tandem {

enum class Precision {
  kFloat32,   // Activations and caches stay in float32.
  kBFloat16,  // Caches are bfloat16, and the inputs of a product may be rounded to it.
};

// The coarse operations that every architecture is written against.
//
// Each output row depends on its own input row (and, for Attend, its sequence's cache) alone: never
// on the number of rows, its place among them or the number of threads.
//
// Operations run in the order given and may be asynchronous; a failure surfaces in the next call
// that returns results. Spans are host memory, read before the call returns. One thread at a time.
class Backend {
 public:
  virtual ~Backend() = default;

  // The facts that decide this backend's bits, such as "cpu-avx2-bf16".
  virtual std::string numeric_class() const = 0;
  // Bytes that could be allocated now.
  virtual size_t FreeMemory() const = 0;

  virtual absl::StatusOr<std::unique_ptr<Buffer>> Allocate(size_t bytes) = 0;
  virtual absl::StatusOr<std::unique_ptr<Matrix>> NewMatrix(const MatrixShape& shape) = 0;
  // Fills rows from `first_row` on with row-major `values` of the matrix's type.
  virtual void WriteRows(Matrix& matrix, int first_row, std::span<const std::byte> values) = 0;
  virtual void Upload(std::span<const float> values, Tensor out) = 0;
  virtual absl::StatusOr<std::vector<float>> Download(Tensor in) = 0;

  // out[i] = table[tokens[i]]
  virtual void Embed(const Matrix& table, std::span<const TokenId> tokens, Tensor out) = 0;
  // out[i] = in[rows[i]]
  virtual void GatherRows(Tensor in, std::span<const int> rows, Tensor out) = 0;
  // sum += addend
  virtual void Add(Tensor addend, Tensor sum) = 0;
  // out = in / sqrt(mean(in^2) + epsilon) * weight. `out` may be `in`.
  virtual void RmsNorm(Tensor in, Tensor weight, float epsilon, Tensor out) = 0;
  // out = in * weights^T + bias. `bias` is [1, weights.rows] or empty.
  virtual void MatMul(Tensor in, const Matrix& weights, Tensor bias, Tensor out) = 0;

  // Bytes that one layer needs in each page.
  virtual size_t KvBytesPerPage(const AttentionShape& shape) const = 0;
  // Says which sequence and position each row has, until the next call. The ranges cover the rows
  // in order, and they and their pages outlive the pass.
  virtual void BeginPass(std::span<const RowRange> ranges) = 0;
  // Normalises and rotates the queries and keys of `qkv`, and writes its keys and values to the
  // cache. `rotation` is [rows, head_dim]: cosines, then sines; dimension i pairs with i + half.
  virtual void RotateAndStore(const AttentionShape& shape, const HeadNorms& norms, Tensor rotation,
                              Tensor qkv, KvView cache) = 0;
  // Causal attention of the queries of `qkv` over the cache. `out` is [rows, heads * head_dim].
  virtual void Attend(const AttentionShape& shape, Tensor qkv, KvView cache, Tensor out) = 0;

  // ProcessRow of proto/contract for each row, with the same bits.
  virtual absl::StatusOr<std::vector<ProcessedRow>> ProcessLogits(std::span<const Tensor> rows,
                                                                  std::span<const RowJob> jobs) = 0;
};

}  // namespace tandem
