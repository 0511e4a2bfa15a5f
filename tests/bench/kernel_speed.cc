// Times single operations of a backend on random values. Each argument is a case,
//
//   OPERATION,REPEATS,COPIES,SIZE,SIZE...
//
// whose repeats take turns among so many copies of the weights or the cache, to keep them out of
// the L2 cache. It prints the seconds of one repeat for each case, as a line of its own.

#include <algorithm>
#include <bit>
#include <functional>
#include <iostream>
#include <map>
#include <numeric>
#include <random>

#include "absl/flags/parse.h"
#include "absl/strings/str_split.h"
#include "kernels/formats/random_codes.h"
#include "kernels/ops/experts.h"
#include "tests/bench/device_flags.h"
#include "tests/kernels/qkv_columns.h"

ABSL_FLAG(std::string, weights, "bf16", "The type of the matrices, such as int8 or int4k");

namespace tandem {
namespace {

// A quantised type has the groups and the scales that a GGUF file gives it.
MatrixShape WithFlaggedType(MatrixShape shape) {
  const auto* found =
      std::ranges::find(kTypeTraits, absl::GetFlag(FLAGS_weights), &TypeTraits::name);
  CHECK(found != kTypeTraits.end()) << "--weights names no type";
  shape.type = static_cast<DType>(found - kTypeTraits.begin());
  shape.scale_columns = found->least_group;
  shape.scale_type = ScaleType::kFloat16;
  return shape;
}

// Normal bfloat16 values, two in each float. A card draws less power on zeros, and so runs faster.
std::span<const float> RandomPool() {
  static const std::vector<float> pool = [] {
    std::mt19937 random(0);
    std::normal_distribution<float> normal;
    std::vector<float> values(1 << 20);
    for (float& value : values) {
      const uint32_t high = std::bit_cast<uint32_t>(normal(random)) & 0xFFFF0000;
      value = std::bit_cast<float>(high | std::bit_cast<uint32_t>(normal(random)) >> 16);
    }
    return values;
  }();
  return pool;
}

// One case, and the memory that it takes.
class Case {
 public:
  Case(Backend& backend, int repeats, int copies, std::vector<int> sizes)
      : backend_(backend), repeats_(repeats), copies_(copies), sizes_(std::move(sizes)) {}

  // Sizes: rows, outputs, columns, and 1 if the matrix is gated.
  double Product() {
    const MatrixShape shape = {size(1), size(2), DType::kBFloat16, size(3) == 1};
    std::vector<std::unique_ptr<Matrix>> weights(copies_);
    for (std::unique_ptr<Matrix>& copy : weights) copy = RandomMatrix(shape);
    const Tensor in = backend_.AsOperand(RandomTensor(size(0), shape.columns));
    Tensor out = RandomTensor(size(0), shape.outputs());
    if (shape.gated) out = backend_.AsOperand(out);
    return TimeInAPass([&](int copy) { backend_.MatMul(in, *weights[copy], {}, out); });
  }

  // Sizes: streams, rows of each, keys of each, heads, key heads, and the width of a head.
  double Attention() {
    const AttentionShape shape = {size(3), size(4), size(5)};
    const std::vector<KvView> caches = PlaceStreams(shape);
    const Tensor qkv = RandomTensor(size(0) * size(1), QkvColumns(shape));
    const Tensor out = backend_.AsOperand(RandomTensor(qkv.rows, shape.heads * shape.head_dim));
    return TimeInAPass([&](int copy) { backend_.Attend(shape, qkv, caches[copy], {}, out); });
  }

  // Sizes: as for Attention.
  double RotateAndStore() {
    const AttentionShape shape = {size(3), size(4), size(5)};
    const std::vector<KvView> caches = PlaceStreams(shape);
    const HeadNorms norms = {RandomTensor(1, shape.head_dim), RandomTensor(1, shape.head_dim), 1};
    const Tensor qkv = RandomTensor(size(0) * size(1), QkvColumns(shape));
    const Tensor rotation = RandomTensor(qkv.rows, shape.head_dim);
    return TimeInAPass(
        [&](int copy) { backend_.RotateAndStore(shape, norms, rotation, qkv, caches[copy]); });
  }

  // Sizes: rows and columns.
  double AddAndNorm() {
    const Tensor addend = RandomTensor(size(0), size(1));
    const Tensor sum = RandomTensor(size(0), size(1));
    const Tensor out = backend_.AsOperand(RandomTensor(size(0), size(1)));
    const Tensor weight = RandomTensor(1, size(1));
    return TimeInAPass([&](int /*copy*/) { backend_.AddAndNorm(addend, sum, weight, 1e-6, out); });
  }

  // Sizes: rows, experts, those chosen for a row, the model's width, and an expert's. The choices
  // go round the experts, and each copy goes on where the last ended.
  double Experts() {
    const int rows = size(0);
    const int chosen = size(2);
    const MatrixShape down_shape = {size(3), size(4), DType::kBFloat16, false, {}, size(1)};
    const auto gate_up = RandomMatrix({2 * size(4), size(3), DType::kBFloat16, true, {}, size(1)});
    const auto down = RandomMatrix(down_shape);
    const Tensor experts = RandomTensor(copies_ * rows, chosen);
    std::vector<float> numbers(experts.size());
    for (size_t i = 0; i < numbers.size(); ++i) numbers[i] = static_cast<float>(i % size(1));
    backend_.Upload(numbers, experts);
    const Tensor weights = RandomTensor(rows, chosen);
    const Tensor in = backend_.AsOperand(RandomTensor(rows, size(3)));
    const Tensor out = RandomTensor(rows, size(3));
    const Tensor order = RandomTensor(rows, ExpertOps::OrderColumns(chosen));
    const Tensor inner = backend_.AsOperand(RandomTensor(rows * chosen, size(4)));
    const Tensor scratch = RandomTensor(rows * chosen, size(3));
    return TimeInAPass([&](int copy) {
      const ExpertChoices choices = {experts.Rows(copy * rows, rows), weights};
      backend_.experts().Activate(in, choices.experts, {*gate_up}, order, inner);
      backend_.experts().Combine(inner, choices, {*down}, order, scratch, out);
    });
  }

  // Sizes: rows and the vocabulary. It samples with top_p 0.9, and includes the wait for results.
  double Logits() {
    const Tensor logits = RandomTensor(size(0), size(1));
    std::vector<Tensor> rows(logits.rows);
    for (int row = 0; row < logits.rows; ++row) rows[row] = logits.Rows(row, 1);
    const SamplingSettings settings = {.top_p = 0.9};
    const std::vector jobs(rows.size(), RowJob{&settings});
    return Time([&] {
      for (int i = 0; i < repeats_; ++i) Must(backend_.ProcessLogits(rows, jobs));
    });
  }

 private:
  int size(int index) const { return sizes_.at(index); }

  Tensor RandomTensor(int rows, int columns) {
    buffers_.push_back(Must(backend_.Allocate(sizeof(float) * rows * columns)));
    const Tensor tensor = buffers_.back()->View(rows, columns);
    const std::span<const float> pool = RandomPool();
    for (size_t first = 0; first < tensor.size(); first += pool.size()) {
      const int count = static_cast<int>(std::min(pool.size(), tensor.size() - first));
      backend_.Upload(pool.first(count), {tensor.data + first, 1, count});
    }
    return tensor;
  }

  std::unique_ptr<Matrix> RandomMatrix(MatrixShape shape) {
    shape = WithFlaggedType(shape);
    std::unique_ptr<Matrix> matrix = Must(backend_.NewMatrix(shape));
    std::span<const std::byte> pool = std::as_bytes(RandomPool());
    std::vector<std::byte> codes;
    if (IsQuantized(shape.type)) {
      MatrixShape few = shape;
      few.rows = 61;
      few.count = 1;
      pool = codes = RandomCodes(few, 1, /*fine_scales=*/true);
    }
    const int rows = shape.count * shape.rows;
    const int most = static_cast<int>(pool.size() / shape.row_bytes());
    for (int row = 0; row < rows; row += most) {
      backend_.WriteRows(*matrix, row, pool.first(std::min(most, rows - row) * shape.row_bytes()));
    }
    return matrix;
  }

  // Makes the pass that Attention's sizes describe, and returns the copies of its cache.
  std::vector<KvView> PlaceStreams(const AttentionShape& shape) {
    const int rows = size(1);
    const int pages_each = (size(2) + kPageTokens - 1) / kPageTokens;
    pages_.resize(size(0) * pages_each);
    std::iota(pages_.begin(), pages_.end(), 0);
    ranges_.clear();
    for (int stream = 0; stream < size(0); ++stream) {
      ranges_.push_back({stream * rows, rows, size(2) - rows,
                         std::span(pages_).subspan(stream * pages_each, pages_each)});
    }
    const size_t page_bytes = backend_.KvBytesPerPage(shape);
    std::vector<KvView> caches(copies_);
    for (KvView& cache : caches) {
      const Tensor pool = RandomTensor(pages_.size(), page_bytes / sizeof(float));
      cache = {reinterpret_cast<std::byte*>(pool.data), page_bytes};
    }
    return caches;
  }

  // The first two runs load the kernels and capture a graph.
  double Time(const std::function<void()>& run) const {
    run();
    run();
    return SecondsFor(run) / repeats_;
  }

  // As in a step, a pass of short ranges is replayed as a graph, so launches cost the host nothing.
  double TimeInAPass(const std::function<void(int copy)>& operation) {
    return Time([&] {
      backend_.BeginPass(ranges_);
      for (int i = 0; i < repeats_; ++i) operation(i % copies_);
      backend_.EndPass();
      CHECK_OK(backend_.Synchronize());
    });
  }

  Backend& backend_;
  const int repeats_;
  const int copies_;
  const std::vector<int> sizes_;
  std::vector<std::unique_ptr<Buffer>> buffers_;
  std::vector<int32_t> pages_ = {0};
  std::vector<RowRange> ranges_ = {{.rows = 1, .pages = pages_}};
};

double Measure(Backend& backend, std::string_view argument) {
  const std::map<std::string, double (Case::*)()> operations = {
      {"product", &Case::Product}, {"attention", &Case::Attention},
      {"norm", &Case::AddAndNorm}, {"store", &Case::RotateAndStore},
      {"experts", &Case::Experts}, {"logits", &Case::Logits}};
  const std::vector<std::string> words = absl::StrSplit(argument, ',');
  CHECK(words.size() > 3 && operations.contains(words[0])) << argument << " is no case";
  std::vector<int> sizes;
  for (const std::string& word : std::span(words).subspan(3)) sizes.push_back(std::stoi(word));
  Case one(backend, std::stoi(words[1]), std::stoi(words[2]), std::move(sizes));
  return std::invoke(operations.at(words[0]), one);
}

}  // namespace
}  // namespace tandem

int main(int argc, char** argv) {
  const std::vector<char*> arguments = absl::ParseCommandLine(argc, argv);
  const std::shared_ptr<tandem::Backend> backend = tandem::OpenFlaggedDevice();
  for (const char* argument : std::span(arguments).subspan(1)) {
    std::cout << tandem::Measure(*backend, argument) << '\n' << std::flush;
  }
}
