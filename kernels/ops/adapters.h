#pragma once

// Low-rank adapters (LoRA): products in which each row may have an update of its own.

#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/tensor.h"

namespace tandem {

inline constexpr int kMaxAdapterRank = 512;
// Of one adapter to one matrix, which may stack queries, keys and values.
inline constexpr int kMaxUpdates = 3;

// Adds scale * B * A to some consecutive rows of a matrix. The values are on the host.
struct LowRankUpdate {
  int columns() const { return static_cast<int>(a.size()) / rank; }
  int rows() const { return static_cast<int>(b_rows.size()); }

  int first_row = 0;  // As Backend::WriteRows counts, so a gated matrix's values follow its gates.
  int rank = 0;
  float scale = 1;
  std::span<const float> a;          // [rank, the matrix's columns]
  std::vector<const float*> b_rows;  // Each is [rank].
};

// For each of a model's adaptable products, up to kMaxUpdates updates in the order of their rows.
using AdapterUpdates = std::vector<std::vector<LowRankUpdate>>;

// An adapter in a backend's memory, in whatever layout that prefers.
class AdapterWeights {
 public:
  virtual ~AdapterWeights() = default;
};

class AdapterOps {
 public:
  virtual ~AdapterOps() = default;

  // Copies the values, rounded to bfloat16 unless the precision is float32.
  virtual absl::StatusOr<std::unique_ptr<AdapterWeights>> NewAdapter(
      const AdapterUpdates& updates) = 0;
  // Follows Backend::BeginPass, and gives the adapter of each of the pass's ranges, or null.
  virtual void UseAdapters(std::span<const AdapterWeights* const> adapters) = 0;
  // Backend::MatMul over all rows of the pass, with one matrix. Each row also gets its adapter's
  // updates to `product`, after the bias and before any activation. A row without such updates has
  // the bits that Backend::MatMul gives it. Only a gated product's `out` may be an operand.
  virtual void MatMul(int product, Tensor in, const Matrix& weights, Tensor bias, Tensor out) = 0;
};

}  // namespace tandem
