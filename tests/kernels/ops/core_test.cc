// Every operation, on every backend that this machine can run, against its plain twin.

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "proto/contract/policy_state.h"
#include "tests/kernels/harness.h"

namespace tandem {
namespace {

// Multiplies `rows` rows, `chunk` at a time.
Values Product(Device device, const MatrixShape& shape, int rows, int chunk, bool bias) {
  const auto weights = device.PutMatrix(
      RandomValues(shape.rows * shape.columns, 1, 1 / std::sqrt(shape.columns)), shape);
  const Tensor in = device.Put(RandomValues(rows * shape.columns, 2), shape.columns);
  const Tensor biases = bias ? device.Put(RandomValues(shape.rows, 3), shape.rows) : Tensor();
  const Tensor out = device.Poisoned(rows, shape.outputs());
  for (int first = 0; first < rows; first += chunk) {
    const int count = std::min(chunk, rows - first);
    device->MatMul(in.Rows(first, count), *weights, biases, out.Rows(first, count));
  }
  return device.Read(out);
}

TEST_P(BackendTest, MatMul) {
  for (const DType type : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
    for (const MatrixShape shape : {MatrixShape{1, 1, type},
                                    {47, 33, type},
                                    {64, 64, type},
                                    {2, 7, type, true},
                                    {150, 95, type, true},
                                    {34, 2500, type}}) {
      SCOPED_TRACE(testing::Message() << shape.rows << "x" << shape.columns);
      const bool bias = shape.rows != 64;
      const Values whole = Product(Tested(), shape, 77, 77, bias);
      ASSERT_TRUE(Near(whole, Product(Plain(), shape, 77, 77, bias), 2e-5));
      for (const int chunk : {1, 2, 7, 12, 19}) {
        ASSERT_EQ(Product(Tested(1 + chunk % 2), shape, 77, chunk, bias), whole) << chunk;
      }
    }
  }
}

TEST_P(BackendTest, RowOperations) {
  for (const DType type : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
    for (const int columns : {1, 37, 64}) {
      const auto run = [&](Device device) {
        std::vector<int> rows(40);
        for (int i = 0; i < 40; ++i) rows[i] = i * i % 40;
        const auto table = device.PutMatrix(RandomValues(45 * columns, 1), {45, columns, type});
        const Tensor embedded = device.Poisoned(40, columns);
        const Tensor out = device.Poisoned(40, columns);
        device->Embed(*table, rows, embedded);
        device->GatherRows(embedded, rows, out);
        device->RmsNorm(out, device.Put(RandomValues(columns, 2), columns), 0.01, out);
        device->Add(embedded, out);
        return device.Read(out);
      };
      EXPECT_TRUE(Near(run(Tested()), run(Plain()), 1e-6)) << columns;
    }
  }
}

// Runs two sequences of `length` rows side by side, `chunk` rows of each at a time, on scattered
// pages that start as NaNs.
Values AttendInChunks(Device device, const AttentionShape& shape, int length, int chunk) {
  const int dim = shape.head_dim;
  const int pages_each = (length + kPageTokens - 1) / kPageTokens;
  std::vector<int32_t> pages(2 * pages_each);
  std::iota(pages.begin(), pages.end(), 0);
  std::ranges::shuffle(pages, std::mt19937(chunk));
  const size_t layer_bytes = device->KvBytesPerPage(shape);
  const float nan_in_both_halves = std::bit_cast<float>(0x7FC07FC0);
  const Tensor pool = device.Put(Values(pages.size() * layer_bytes / 2, nan_in_both_halves), 1);
  const KvView cache = {reinterpret_cast<std::byte*>(pool.data) + layer_bytes, 2 * layer_bytes};
  HeadNorms norms;
  if (shape.heads % 2 == 0) {
    norms = {device.Put(RandomValues(dim, 1), dim), device.Put(RandomValues(dim, 2), dim), 0.01};
  }
  const int columns = shape.qkv_columns();
  const Tensor all_qkv = device.Put(RandomValues(2 * length * columns, 3), columns);
  const Tensor all_rotation = device.Put(RandomValues(2 * length * dim, 4, 0.6), dim);

  Values results[2];
  for (int first = 0; first < length; first += chunk) {
    const int count = std::min(chunk, length - first);
    const std::vector<RowRange> ranges = {{0, count, first, std::span(pages).first(pages_each)},
                                          {count, count, first, std::span(pages).last(pages_each)}};
    std::vector<int> rows(2 * count);
    for (int i = 0; i < 2 * count; ++i) rows[i] = i / count * length + first + i % count;
    const Tensor qkv = device.Poisoned(2 * count, columns);
    const Tensor rotation = device.Poisoned(2 * count, dim);
    const Tensor out = device.Poisoned(2 * count, shape.heads * dim);
    device->GatherRows(all_qkv, rows, qkv);
    device->GatherRows(all_rotation, rows, rotation);
    device->BeginPass(ranges);
    device->RotateAndStore(shape, norms, rotation, qkv, cache);
    device->Attend(shape, qkv, cache, out);
    const Values values = device.Read(out);
    const auto middle = values.begin() + values.size() / 2;
    results[0].insert(results[0].end(), values.begin(), middle);
    results[1].insert(results[1].end(), middle, values.end());
  }
  results[0].insert(results[0].end(), results[1].begin(), results[1].end());
  return results[0];
}

TEST_P(BackendTest, Attention) {
  constexpr int kLength = 530;
  // A bfloat16 key is off by up to 2^-9, and scores here reach 10.
  const float tolerance = precision() == Precision::kFloat32 ? 1e-5 : 3e-2;
  for (const AttentionShape shape :
       {AttentionShape{3, 1, 64, 0}, {2, 2, 6, 1}, {7, 1, 24, 40}, {4, 2, 80, 270}}) {
    SCOPED_TRACE(shape.head_dim);
    const Values whole = AttendInChunks(Tested(), shape, kLength, kLength);
    ASSERT_TRUE(Near(whole, AttendInChunks(Plain(), shape, kLength, kLength), tolerance));
    for (const int chunk : {1, 3, 7}) {
      ASSERT_EQ(AttendInChunks(Tested(chunk == 3 ? 1 : 2), shape, kLength, chunk), whole) << chunk;
    }
  }
}

SamplingSettings RandomSettings(std::mt19937& random, int vocab_size) {
  const auto pick = [&]<class T>(std::initializer_list<T> choices) {
    return choices.begin()[random() % choices.size()];
  };
  SamplingSettings settings = {.temperature = pick({0.0F, 1e-30F, 0.3F, 1.0F, 1.0F, 5.0F}),
                               .top_k = pick({0U, 0U, 1U, 40U, 4000U}),
                               .top_p = pick({1.0F, 1.0F, 0.0F, 0.5F, 0.999F}),
                               .min_p = pick({0.0F, 0.0F, 0.05F}),
                               .penalties = {pick({1.0F, 1.3F}), pick({0.0F, 0.4F})}};
  if (random() % 3 == 0) settings.logit_bias = {{vocab_size - 1, 6}};
  if (random() % 4 == 0 && settings.temperature > 0) {
    settings.mirostat = {pick({0.1F, 3.0F, 8.0F}), 0.1F};
  }
  return settings;
}

TEST_P(BackendTest, ProcessLogitsHasTheContractsBits) {
  std::mt19937 random(1);
  Device tested = Tested();
  Device plain = Plain();
  for (int trial = 0; trial < 400; ++trial) {
    const int vocab_size = std::array{1, 6, 33, 1000, 9001}[trial % 5];
    Values logits = RandomValues(vocab_size, trial, 1 + trial % 7);
    if (trial % 37 == 0) logits[random() % vocab_size] = trial % 2 == 0 ? NAN : kMinusInfinity;
    PolicyState state(RandomSettings(random, vocab_size), std::array{trial}, ~uint64_t{0} - trial,
                      2);
    for (int i = 0; i < trial % 9; ++i) state.Append(random() % vocab_size);
    RowJob job = state.NextJob();
    std::vector<uint32_t> mask((vocab_size + 31) / 32);
    std::ranges::generate(mask, std::ref(random));
    if (random() % 3 == 0) job.mask = mask;
    if (random() % 2 == 0) job.top_logprobs = random() % 21;
    if (random() % 5 == 0) job.given = random() % vocab_size;
    const auto process = [&](Device& device) {
      return Must(
          device->ProcessLogits(std::array{device.Put(logits, vocab_size)}, std::array{job}));
    };
    ASSERT_TRUE(process(tested) == process(plain)) << trial;
  }
}

}  // namespace
}  // namespace tandem
