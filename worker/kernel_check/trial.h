#pragma once

#include <memory>
#include <random>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/fast_kernels.h"

namespace tandem {

// One operation on seeded inputs, which it runs with whichever kernel the backend has been told to
// use. The inputs' exponents vary widely, so that any other order of sums gives other bits.
class KernelTrial {
 public:
  // It may take fewer rows than `wanted_rows`, to bound its memory.
  static absl::StatusOr<std::unique_ptr<KernelTrial>> Create(Backend& backend,
                                                             const Operation& operation,
                                                             int wanted_rows);

  int most_rows() const { return most_rows_; }
  // The output, and a row after it that nothing may write. Compare it as bytes.
  absl::StatusOr<std::vector<float>> Result(int rows);
  absl::StatusOr<double> Microseconds(int rows);

 private:
  KernelTrial(Backend& backend, const Operation& operation)
      : backend_(backend), operation_(operation) {}

  // Rows of the output for each row of the pass.
  int fan_out() const {
    return operation_.kind == Operation::Kind::kExperts ? operation_.chosen : 1;
  }
  int output_columns() const;

  absl::StatusOr<Tensor> Allocate(int rows, int columns);
  absl::StatusOr<Tensor> RandomTensor(int rows, int columns, int spread, float size = 1);
  float RandomValue(int spread);
  std::vector<std::byte> RandomWeightRows(int rows);
  absl::Status PrepareWeights();
  absl::Status PrepareProduct();
  absl::Status PrepareExperts();
  absl::Status PrepareAttention();
  void Run(int rows, int copy);

  Backend& backend_;
  const Operation operation_;
  int most_rows_ = 0;
  std::mt19937 random_{1};
  std::vector<std::unique_ptr<Buffer>> buffers_;
  // Enough copies that a timed run finds none of them in the card's L2 cache.
  std::vector<std::unique_ptr<Matrix>> weights_;
  Tensor in_;
  Tensor out_;
  Tensor filler_;  // One row, which `out_` is filled with before a run.
  Tensor bias_;
  Tensor experts_;
  Tensor order_;
  std::vector<int32_t> pages_;
  KvView cache_;
};

}  // namespace tandem
