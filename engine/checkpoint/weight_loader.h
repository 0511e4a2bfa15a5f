#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/checkpoint/part.h"
#include "engine/checkpoint/weight_source.h"
#include "kernels/backend.h"

namespace tandem {

struct MatrixOptions {
  bool gated = false;  // The parts are gates, then values.
  Activation activation;
  int count = 1;            // The parts fill this many matrices in turn; see MatrixShape::count.
  bool transposed = false;  // Each of those is transposed, and widened if it is quantised.
  bool exact = false;       // Keeps the stored values even where other matrices are rounded.
  DType for_int4 = DType::kInt4K;  // What kInt4K becomes for this matrix: also kInt5K or kInt8.
  bool adaptable = false;          // For a Linear: adapters may update its parts' modules.
};

struct AdaptableProduct;

// Float32 values in a backend's memory. The default one is an empty tensor.
struct Vector {
  std::unique_ptr<Buffer> buffer;
  Tensor values;  // [1, size]
};

// What has been loaded.
struct WeightTotals {
  WeightTotals& operator+=(const WeightTotals& other) {
    parameters += other.parameters;
    bytes += other.bytes;
    return *this;
  }

  uint64_t parameters = 0;  // Values asked of the source.
  uint64_t bytes = 0;       // In the backend, before any padding.
};

// Streams tensors from a source into a backend, a megabyte at a time. A tensor that is missing, or
// is not of the shape asked for, is an error that names it. Extents of 1 are ignored in shapes.
class WeightLoader {
 public:
  struct Options {
    // A float type, kInt8 or kInt4K. Unset keeps each matrix as it is stored, and quantised ones
    // always stay so.
    std::optional<DType> matrix_type;
    // Reads and allocates nothing: what is returned has a shape and no values.
    bool count_only = false;
    std::function<void(uint64_t values)> on_read;        // See LoadOptions.
    bool finite_only = false;                            // Likewise.
    std::vector<AdaptableProduct>* adaptable = nullptr;  // If set, Linears list theirs here.
  };

  WeightLoader(WeightSource& source, Backend& backend, const Options& options)
      : source_(source), backend_(backend), options_(options) {}

  // Says whether this rank holds the weights that follow. It only counts those of another pipeline
  // stage, as with `count_only`.
  void Hold(bool holds) { holds_ = holds; }
  bool holds() const { return holds_; }

  // Whether there is a tensor of this name, or any under the module of this name. Synthetic weights
  // have every name and every shape.
  bool Has(const std::string& name) const { return source_.Has(name); }
  bool Has(const std::string& name, const Extents& extents) const {
    return source_.Has(name, extents);
  }
  // Whether both tensors are stored, and are not copies of one.
  absl::StatusOr<bool> Differ(const std::string& name, const std::string& other) const {
    return source_.Differ(name, other);
  }
  // The first of the names that it has, or else the first.
  std::string Spelling(std::initializer_list<std::string> names) const;

  // Each part is quantised or not as its tensor is. Parts of different types are widened.
  absl::StatusOr<std::unique_ptr<Matrix>> LoadMatrix(const std::vector<Part>& parts, int columns,
                                                     const MatrixOptions& options = {});
  // Cuts the parts into runs that LoadMatrix can stack without widening one that is quantised.
  absl::StatusOr<std::vector<std::vector<Part>>> CutByType(const std::vector<Part>& parts,
                                                           int columns);
  absl::StatusOr<Vector> LoadVector(const std::vector<Part>& parts);

  // For weights that are rearranged on the host: a whole tensor, widened.
  absl::StatusOr<std::vector<float>> ReadFloats(const std::string& name, const Extents& extents);
  // A whole tensor of integers, each of which must lie in [0, end).
  absl::StatusOr<std::vector<float>> ReadIndices(const std::string& name, const Extents& extents,
                                                 int end);
  // `values` are row-major, and are rounded to `shape.type`, which cannot be quantised.
  absl::StatusOr<std::unique_ptr<Matrix>> MakeMatrix(const MatrixShape& shape,
                                                     std::span<const float> values);
  absl::StatusOr<Vector> MakeVector(std::span<const float> values);
  // One that every stage holds.
  absl::StatusOr<Vector> MakeCommonVector(std::span<const float> values);

  std::vector<AdaptableProduct>* adaptable() const { return options_.adaptable; }
  // What has been loaded or counted since the last call.
  WeightTotals TakeTotals() { return std::exchange(totals_, {}); }
  // The types in which LoadMatrix has left matrices, but for the exact ones.
  const std::set<DType>& matrix_types() const { return matrix_types_; }

 private:
  bool only_counts() const { return options_.count_only || !holds_; }
  void CountParameters(uint64_t values);
  // With `finite_only`, makes reading fail at a NaN or an infinity.
  StoredRows Watched(StoredRows stored, const std::string& name) const;
  absl::StatusOr<StoredRows> Open(const TensorWindow& window);
  absl::StatusOr<std::unique_ptr<Matrix>> NewMatrix(const MatrixShape& shape);
  // The bytes of a few rows from `first` on, valid until the next call.
  absl::StatusOr<std::span<const std::byte>> ReadChunk(const StoredRows& stored, int first);
  absl::Status AppendWidened(const StoredRows& stored, std::vector<float>& values);
  absl::Status Stream(const StoredRows& stored, Matrix& matrix, int first_row);
  absl::Status Transpose(std::span<const StoredRows> parts, Matrix& matrix);
  void Write(std::span<const float> values, Matrix& matrix, int first_row);

  WeightSource& source_;
  Backend& backend_;
  Options options_;
  bool holds_ = true;
  std::vector<std::byte> chunk_;
  WeightTotals totals_;
  std::set<DType> matrix_types_;
};

}  // namespace tandem
