#pragma once

#include <cstdint>
#include <functional>
#include <numeric>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/tensor.h"

namespace tandem {

using Extents = std::vector<int64_t>;

inline int64_t ElementCount(const Extents& extents) {
  return std::reduce(extents.begin(), extents.end(), int64_t{1}, std::multiplies());
}

// The part [first, first + count) of a dimension of size `whole` that one rank loads.
struct Slice {
  bool operator==(const Slice&) const = default;

  int whole = 0;
  int first = 0;
  int count = 0;

  static Slice All(int whole) { return {whole, 0, whole}; }
  // From heads to features, say.
  Slice Times(int size) const { return {whole * size, first * size, count * size}; }
  // The same part, where its dimension starts at `start` of a larger one.
  Slice Within(int larger, int start) const { return {larger, start + first, count}; }
};

// A rectangle of a tensor, whose last extent is its columns and whose others make up its rows.
struct TensorWindow {
  std::string name;
  Extents extents;
  int64_t first_row = 0;
  int rows = 0;
  Slice columns;  // All of them, unless the tensor is a vector.
};

// A window that is known to exist. It must not outlive its source.
struct StoredRows {
  MatrixShape shape;
  // Fills `out` with whole rows of the window from `first` on, as Backend::WriteRows takes them.
  std::function<absl::Status(int first, std::span<std::byte> out)> read;
};

// Where a model's tensors come from. Extents of 1 are ignored when shapes are compared.
class WeightSource {
 public:
  virtual ~WeightSource() = default;

  // Whether there is a tensor of this name, or any under the module of this name.
  virtual bool Has(const std::string& name) const = 0;
  virtual bool Has(const std::string& name, const Extents& extents) const = 0;

  // Whether both tensors are stored, and are not copies of one. This may read them whole.
  virtual absl::StatusOr<bool> Differ(const std::string& /*name*/,
                                      const std::string& /*other*/) const {
    return false;
  }

  // Fails, naming the tensor, unless it exists with these extents.
  virtual absl::StatusOr<StoredRows> Open(const TensorWindow& window) = 0;
  // A whole tensor of integers, each of which must lie in [0, end).
  virtual absl::StatusOr<std::vector<int64_t>> ReadIndices(const std::string& name,
                                                           const Extents& extents, int end) = 0;

  // Called once a model is loaded, for a format in which no tensor may be left over.
  virtual absl::Status CheckAllUsed() const { return absl::OkStatus(); }
};

}  // namespace tandem
