#include "worker/kernel_check/trial.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <numeric>

#include "absl/status/status_macros.h"
#include "kernels/formats/convert.h"
#include "kernels/formats/random_codes.h"
#include "kernels/ops/experts.h"

namespace tandem {
namespace {

constexpr int kMostTrialValues = 1 << 26;  // In the input, and in the output.
// Random values repeat after these many. They are primes, so that no wrong stride goes unseen.
constexpr int kPeriodValues = 65537;
constexpr int kPeriodRows = 257;
constexpr int kExponentSpread = 6;      // Of a product's operands, either way.
constexpr int kEarlierPositions = 100;  // That attention's rows follow.
constexpr size_t kBeyondL2Bytes = size_t{128} << 20;
constexpr int kMostCopies = 8;

}  // namespace

absl::StatusOr<std::unique_ptr<KernelTrial>> KernelTrial::Create(Backend& backend,
                                                                 const Operation& operation,
                                                                 int wanted_rows) {
  std::unique_ptr<KernelTrial> trial(new KernelTrial(backend, operation));
  const int columns = trial->output_columns();
  const int row_values = std::max(trial->fan_out() * columns, operation.matrix.columns);
  trial->most_rows_ = std::clamp(kMostTrialValues / row_values, 1, wanted_rows);
  ASSIGN_OR_RETURN(trial->out_, trial->Allocate(trial->most_rows_ * trial->fan_out() + 1, columns));
  ASSIGN_OR_RETURN(trial->filler_, trial->RandomTensor(1, columns, 0));
  RETURN_IF_ERROR(operation.kind == Operation::Kind::kAttention ? trial->PrepareAttention()
                                                                : trial->PrepareProduct());
  RETURN_IF_ERROR(backend.Synchronize());
  return trial;
}

int KernelTrial::output_columns() const {
  if (operation_.kind == Operation::Kind::kAttention) {
    return operation_.attention.heads * operation_.attention.head_dim;
  }
  const MatrixShape& shape = operation_.matrix;
  return shape.outputs() * (operation_.kind == Operation::Kind::kProduct ? shape.count : 1);
}

absl::StatusOr<Tensor> KernelTrial::Allocate(int rows, int columns) {
  ASSIGN_OR_RETURN(buffers_.emplace_back(), backend_.Allocate(sizeof(float) * rows * columns));
  return buffers_.back()->View(rows, columns);
}

// Times a power of two from 2^-spread to 2^spread.
float KernelTrial::RandomValue(int spread) {
  const int exponent = std::uniform_int_distribution(-spread, spread)(random_);
  return std::ldexp(std::normal_distribution<float>()(random_), exponent);
}

absl::StatusOr<Tensor> KernelTrial::RandomTensor(int rows, int columns, int spread, float size) {
  ASSIGN_OR_RETURN(const Tensor tensor, Allocate(rows, columns));
  std::vector<float> values(tensor.size());
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = i < kPeriodValues ? RandomValue(spread) * size : values[i - kPeriodValues];
  }
  backend_.Upload(values, tensor);
  return tensor;
}

// Their size keeps sums near 1, where an activation hides no difference.
std::vector<std::byte> KernelTrial::RandomWeightRows(int rows) {
  MatrixShape shape = operation_.matrix;
  shape.rows = rows;
  shape.count = 1;
  if (IsQuantized(shape.type)) return RandomCodes(shape, random_(), /*fine_scales=*/true);
  const float size = std::ldexp(1 / std::sqrt(1.0F * shape.columns), -2 * kExponentSpread + 3);
  std::vector<std::byte> bytes(rows * shape.row_bytes());
  for (size_t at = 0; at < bytes.size(); at += SizeOf(shape.type)) {
    StoreValue(RandomValue(kExponentSpread) * size, shape.type, &bytes[at]);
  }
  return bytes;
}

absl::Status KernelTrial::PrepareWeights() {
  const MatrixShape& shape = operation_.matrix;
  const int rows = shape.count * shape.rows;
  const std::vector<std::byte> period = RandomWeightRows(std::min(rows, kPeriodRows));
  const size_t copies = kBeyondL2Bytes / (rows * shape.row_bytes()) + 1;
  while (weights_.size() < std::min<size_t>(copies, kMostCopies)) {
    ASSIGN_OR_RETURN(weights_.emplace_back(), backend_.NewMatrix(shape));
    for (int first = 0; first < rows; first += kPeriodRows) {
      const size_t bytes = std::min(rows - first, kPeriodRows) * shape.row_bytes();
      backend_.WriteRows(*weights_.back(), first, std::span(period).first(bytes));
    }
  }
  return absl::OkStatus();
}

absl::Status KernelTrial::PrepareProduct() {
  const MatrixShape& shape = operation_.matrix;
  const bool of_experts = operation_.kind == Operation::Kind::kExperts;
  const int columns = shape.columns * (of_experts ? 1 : shape.count);
  RETURN_IF_ERROR(PrepareWeights());
  // Random codes keep their inputs' size, so there the inputs must keep the sums near 1.
  const float size = IsQuantized(shape.type) ? std::ldexp(1.0F, 2 - kExponentSpread) : 1;
  ASSIGN_OR_RETURN(const Tensor values, RandomTensor(most_rows_, columns, kExponentSpread, size));
  ASSIGN_OR_RETURN(in_, Allocate(most_rows_, columns));
  in_ = backend_.AsOperand(in_);
  backend_.JoinParts({values.data, 1, most_rows_ * columns}, in_);
  if (of_experts) return PrepareExperts();
  if (shape.count == 1) {
    ASSIGN_OR_RETURN(bias_, RandomTensor(1, shape.rows, 0));
  }
  return absl::OkStatus();
}

// Early experts are chosen more often than late ones, and the last never.
absl::Status KernelTrial::PrepareExperts() {
  ASSIGN_OR_RETURN(experts_, Allocate(most_rows_, operation_.chosen));
  ASSIGN_OR_RETURN(order_, Allocate(most_rows_, ExpertOps::OrderColumns(operation_.chosen)));
  std::uniform_int_distribution any(0, std::max(operation_.matrix.count - 2, 0));
  std::vector<float> experts(experts_.size());
  for (float& expert : experts) expert = static_cast<float>(std::min(any(random_), any(random_)));
  backend_.Upload(experts, experts_);
  return absl::OkStatus();
}

absl::Status KernelTrial::PrepareAttention() {
  const AttentionShape& shape = operation_.attention;
  const int positions = kEarlierPositions + most_rows_;
  pages_.resize(positions / kPageTokens + 1);
  std::iota(pages_.begin(), pages_.end(), 0);
  std::ranges::shuffle(pages_, random_);
  const size_t page_bytes = backend_.KvBytesPerPage(shape);
  ASSIGN_OR_RETURN(buffers_.emplace_back(), backend_.Allocate(pages_.size() * page_bytes));
  cache_ = {buffers_.back()->data(), page_bytes};

  const int columns = (shape.heads + 2 * shape.kv_heads) * shape.head_dim;
  ASSIGN_OR_RETURN(const Tensor qkv, RandomTensor(positions, columns, 1));
  ASSIGN_OR_RETURN(const Tensor rotation, RandomTensor(positions, 2, 0));
  const RowRange all = {0, positions, 0, pages_};
  backend_.BeginPass({&all, 1});
  backend_.RotateAndStore(shape, {}, rotation, qkv, cache_);
  backend_.EndPass();
  in_ = qkv.Rows(kEarlierPositions, most_rows_);
  return absl::OkStatus();
}

// An even number of rows is run as most layers would, and an odd one the other way: with a bias,
// and with the other type of output.
void KernelTrial::Run(int rows, int copy) {
  const bool usual = rows % 2 == 0;
  const bool usually_operand = operation_.matrix.gated || weights_.empty();
  const Tensor in = in_.Rows(0, rows);
  Tensor out = out_.Rows(0, rows * fan_out());
  if (usual == usually_operand) out = backend_.AsOperand(out);
  if (operation_.kind == Operation::Kind::kAttention) {
    const RowRange range = {0, rows, kEarlierPositions, pages_};
    backend_.BeginPass({&range, 1});
    backend_.Attend(operation_.attention, in, cache_, /*sinks=*/{}, out);
    return backend_.EndPass();
  }
  const Matrix& weights = *weights_[copy % weights_.size()];
  if (operation_.kind == Operation::Kind::kExperts) {
    return backend_.experts().Activate(in, experts_.Rows(0, rows), {weights}, order_, out);
  }
  backend_.MatMul(in, weights, usual ? Tensor() : bias_, out);
}

absl::StatusOr<std::vector<float>> KernelTrial::Result(int rows) {
  const Tensor guarded = out_.Rows(0, rows * fan_out() + 1);
  backend_.GatherRows(filler_, std::vector<int>(guarded.rows, 0), guarded);
  Run(rows, /*copy=*/0);
  return backend_.Download(guarded);
}

// Runs are queued many at a time, so that the wait for them counts for little.
absl::StatusOr<double> KernelTrial::Microseconds(int rows) {
  constexpr int kMostRuns = 16;
  constexpr double kLongEnough = 2000;
  double each = 0;
  for (const int runs : {1, kMostRuns}) {
    const auto start = std::chrono::steady_clock::now();
    for (int run = 0; run < runs; ++run) Run(rows, run + 1);
    RETURN_IF_ERROR(backend_.Synchronize());
    each = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
               .count() /
           runs;
    if (each > kLongEnough) break;
  }
  return each;
}

}  // namespace tandem
