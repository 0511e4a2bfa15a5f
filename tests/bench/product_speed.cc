// Times one bfloat16 matrix product on random values, and prints the seconds for each as JSON.

#include <iostream>
#include <random>

#include "absl/flags/parse.h"
#include "kernels/convert.h"
#include "tests/bench/device_flags.h"

ABSL_FLAG(int, rows, 2048, "Of the input");
ABSL_FLAG(int, outputs, 4096, "Rows of the matrix");
ABSL_FLAG(int, columns, 4096, "Of both");
ABSL_FLAG(int, repeats, 50, "Products to time");

namespace tandem {
namespace {

constexpr int kDistinctRows = 64;

void Measure(int rows, const MatrixShape& shape, int repeats) {
  const std::shared_ptr<Backend> backend = OpenFlaggedDevice();
  // A card draws less power on zeros, and so runs faster.
  std::mt19937 random(0);
  std::normal_distribution<float> normal;
  std::vector<float> values(size_t{kDistinctRows} * shape.columns);
  std::vector<std::byte> stored(2 * values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    StoreValue(values[i] = normal(random), shape.type, &stored[2 * i]);
  }

  const auto weights = Must(backend->NewMatrix(shape));
  const auto in_memory = Must(backend->Allocate(sizeof(float) * rows * shape.columns));
  const auto out_memory = Must(backend->Allocate(sizeof(float) * rows * shape.rows));
  const Tensor in = in_memory->View(rows, shape.columns);
  const Tensor out = out_memory->View(rows, shape.rows);
  for (int row = 0; row < shape.rows; row += kDistinctRows) {
    const size_t count = std::min(kDistinctRows, shape.rows - row);
    backend->WriteRows(*weights, row, std::span(stored).first(2 * count * shape.columns));
  }
  for (int row = 0; row < rows; row += kDistinctRows) {
    const Tensor part = in.Rows(row, std::min(kDistinctRows, rows - row));
    backend->Upload(std::span(values).first(part.size()), part);
  }
  const auto run = [&] {
    for (int i = 0; i < repeats; ++i) backend->MatMul(in, *weights, {}, out);
    Must(backend->Download({out.data, 1, 1}));
  };
  run();
  std::cout << "{\"seconds\": " << SecondsFor(run) / repeats << "}\n";
}

}  // namespace
}  // namespace tandem

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  tandem::Measure(
      absl::GetFlag(FLAGS_rows),
      {absl::GetFlag(FLAGS_outputs), absl::GetFlag(FLAGS_columns), tandem::DType::kBFloat16},
      absl::GetFlag(FLAGS_repeats));
}
