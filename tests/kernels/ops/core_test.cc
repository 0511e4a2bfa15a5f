// Row operations, attention and logit processing, against their plain twins.

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "kernels/ops/rotation.h"
#include "proto/sampling/policy_state.h"
#include "tests/kernels/harness.h"
#include "tests/kernels/qkv_columns.h"

namespace tandem {
namespace {

TEST_P(BackendTest, RowOperations) {
  for (const DType type : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
    for (const int columns : {1, 37, 64}) {
      const auto run = [&](Device device) {
        std::vector<int> rows(40);
        for (int i = 0; i < 40; ++i) rows[i] = i * i % 40;
        const auto table = device.PutMatrix(RandomValues(45 * columns, 1), {45, columns, type});
        const Tensor embedded = device.Poisoned(40, columns);
        const Tensor out = device.Poisoned(40, columns);
        std::vector<TokenId> tokens = rows;
        tokens[9] = kNoToken;
        device->Embed(*table, tokens, {}, embedded);
        device->GatherRows(embedded, rows, out);
        device->RmsNorm(out, device.Put(RandomValues(columns, 2), columns), 0.01, out);
        device->Add(embedded, out);
        return device.Read(out);
      };
      EXPECT_TRUE(Near(run(Tested()), run(Plain()), 1e-6)) << columns;
    }
  }
}

TEST_P(BackendTest, RescaleAndGateValues) {
  const auto run = [](Device device, float bound) {
    const Tensor values = device.Put(RandomValues(7 * 41, 1, 3), 41);
    device->Rescale(values, 1.5, bound);
    device->GateValues(kGelu, device.Put(RandomValues(7 * 41, 2, 3), 41), values);
    return device.Read(values);
  };
  for (const float bound : {0.0F, 4.0F}) {
    EXPECT_TRUE(Near(run(Tested(), bound), run(Plain(), bound), 4e-6)) << bound;
  }
}

TEST_P(BackendTest, CopyColumnsAndMergeParts) {
  const auto run = [](Device device) {
    Values values = RandomValues(3 * 7 * 41, 1);
    for (size_t i = 0; i < values.size(); ++i) {
      if (i % 3 != i / (7 * 41)) values[i] = 0;
    }
    const Tensor merged = device.Poisoned(7, 41);
    const Tensor out = device.Put(RandomValues(7 * 50, 2), 50);
    device->MergeParts(device.Put(values, 7 * 41), merged);
    device->CopyColumns(merged, 2, out, 11, 39);
    return device.Read(out);
  };
  EXPECT_EQ(run(Tested()), run(Plain()));
}

TEST_P(BackendTest, JoinPartsThatDivideOrOverlap) {
  constexpr int kRows = 7;
  constexpr int kParts = 4;
  for (const int columns : {1, 5, 64, 301}) {
    const int width = (columns + kParts - 1) / kParts;
    const Values whole = RandomValues(kRows * columns, 1);
    Values parts;
    for (int run = 0; run < kParts * kRows; ++run) {
      const int first = run % kRows * columns + std::min(run / kRows * width, columns - width);
      parts.insert(parts.end(), whole.begin() + first, whole.begin() + first + width);
    }
    Device device = Tested();
    const Tensor out = device.Poisoned(kRows, columns);
    device->JoinParts(device.Put(parts, kRows * width), out);
    EXPECT_EQ(device.Read(out), whole) << columns;
  }
}

TEST_P(BackendTest, AddAndNormHasTheBitsOfItsTwoHalves) {
  for (const int columns : {5, 300, 9001}) {
    const auto run = [&](Device device, bool apart) {
      const Tensor sum = device.Put(RandomValues(3 * columns, 1), columns);
      const Tensor addend = device.Put(RandomValues(3 * columns, 2), columns);
      const Tensor weight = device.Put(RandomValues(columns, 3), columns);
      const Tensor out = device.Poisoned(3, columns);
      if (apart) {
        device->Add(addend, sum);
        device->RmsNorm(sum, weight, 0.01, out);
      } else {
        device->AddAndNorm(addend, sum, weight, 0.01, out);
      }
      return std::pair(device.Read(sum), device.Read(out));
    };
    const auto results = run(Tested(), false);
    EXPECT_EQ(results, run(Tested(), true));
    EXPECT_EQ(results.first, run(Plain(), true).first);
    EXPECT_TRUE(Near(results.second, run(Plain(), true).second, 1e-6));
  }
}

TEST_P(BackendTest, RotationHasTheHostsBits) {
  const Values frequencies = {1, 0.37F, 1e-4F};
  const std::vector<int32_t> pages(1 << 16);
  const std::vector<RowRange> ranges = {{0, 100, 0, pages}, {100, 2, 1'000'000, pages}};
  const auto run = [&](Device device, int offset, bool backward) {
    const RotationArgs args = {device.Put(frequencies, 3), 1.5F, offset, backward};
    const Tensor out = device.Poisoned(102, 6);
    device->BeginPass(ranges);
    device->Rotation(args, out);
    device->EndPass();
    return device.Read(out);
  };
  EXPECT_EQ(run(Tested(), 0, false), run(Plain(), 0, false));
  const Values turned_back = run(Tested(), 3, true);
  EXPECT_EQ(turned_back, run(Plain(), 3, true));
  EXPECT_NEAR(turned_back[100 * 6], 1.5 * std::cos(-999'997.0), 1e-6);
  EXPECT_NEAR(turned_back[100 * 6 + 3], 1.5 * std::sin(-999'997.0), 1e-6);
}

TEST_P(BackendTest, WinnersAreEmbeddedBeforeTheHostHasSeenThem) {
  constexpr int kTokens = 40;
  constexpr int kFirstToken = 10;  // The table is a share of the vocabulary, as a rank's is.
  Device device = Tested();
  Values own_ids(kTokens - kFirstToken);
  std::iota(own_ids.begin(), own_ids.end(), kFirstToken);
  const auto table = device.PutMatrix(own_ids, {kTokens - kFirstToken, 1});
  const SamplingSettings settings;
  std::vector<Tensor> rows;
  std::vector<RowJob> jobs;
  std::vector<TokenId> tokens;
  for (uint32_t draw = 0; draw < 30; ++draw) {
    rows.push_back(device.Put(RandomValues(kTokens, draw), kTokens));
    jobs.push_back({.settings = &settings, .index = draw});
    tokens.push_back(WinnerOf(draw));
  }
  const std::unique_ptr<Buffer> memory = Must(device->Allocate(sizeof(TokenId) * jobs.size()));
  auto* winners = reinterpret_cast<TokenId*>(memory->data());
  const Tensor embedded = device.Poisoned(tokens.size(), 1);

  const PendingRows pending = device->StartLogits(rows, jobs, winners);
  device->Embed(*table, tokens, {winners, kFirstToken, kFirstToken + 2}, embedded);
  const std::vector<ProcessedRow> results = Must(pending());
  EXPECT_TRUE(results == Must(device->ProcessLogits(rows, jobs)));
  Values expected;
  for (const RowJob& job : jobs) {
    const TokenId winner = Draw(results[job.index], job.noise, job.index)->token;
    expected.push_back(winner >= kFirstToken + 2 ? winner : 0);
  }
  EXPECT_EQ(device.Read(embedded), expected);
}

// Runs two sequences of `length` rows side by side, on scattered pages that start as NaNs. The
// first `prompt` rows of each go in one pass, and the rest `chunk` at a time.
Values AttendInChunks(Device device, const AttentionShape& shape, int length, int prompt,
                      int chunk) {
  const int dim = shape.head_dim;
  const int rotated = dim > 128 ? 64 : dim;
  const int pages_each = (length + kPageTokens - 1) / kPageTokens;
  std::vector<int32_t> pages(2 * pages_each);
  std::iota(pages.begin(), pages.end(), 0);
  std::ranges::shuffle(pages, std::mt19937(chunk));
  const size_t layer_bytes = device->KvBytesPerPage(shape);
  const Tensor pool =
      device.Put(Values(pages.size() * layer_bytes / 2, std::bit_cast<float>(kNanInBothHalves)), 1);
  const KvView cache = {reinterpret_cast<std::byte*>(pool.data) + layer_bytes, 2 * layer_bytes};
  HeadNorms norms;
  if (shape.heads % 2 == 0) {
    norms = {device.Put(RandomValues(dim, 1), dim), device.Put(RandomValues(dim, 2), dim), 0.01};
  }
  Tensor sinks;
  if (shape.heads % 3 != 0 && shape.kv_heads == 1) {
    sinks = device.Put(RandomValues(shape.heads, 5, 3), shape.heads);
    norms.value = device.Put(RandomValues(dim, 6), dim);
    norms.query_growth = {.rate = 0.1, .period = 50};
  }
  const int columns = QkvColumns(shape);
  const Tensor all_qkv = device.Put(RandomValues(2 * length * columns, 3), columns);
  const Tensor all_rotation = device.Put(RandomValues(2 * length * rotated, 4, 0.6), rotated);

  Values results[2];
  for (int first = 0, count = 0; first < length; first += count) {
    count = first < prompt ? prompt : std::min(chunk, length - first);
    const std::vector<RowRange> ranges = {{0, count, first, std::span(pages).first(pages_each)},
                                          {count, count, first, std::span(pages).last(pages_each)}};
    std::vector<int> rows(2 * count);
    for (int i = 0; i < 2 * count; ++i) rows[i] = i / count * length + first + i % count;
    const Tensor qkv = device.Poisoned(2 * count, columns);
    const Tensor rotation = device.Poisoned(2 * count, rotated);
    const Tensor out = device.Poisoned(2 * count, shape.heads * dim);
    device->GatherRows(all_qkv, rows, qkv);
    device->GatherRows(all_rotation, rows, rotation);
    device->BeginPass(ranges);
    device->RotateAndStore(shape, norms, rotation, qkv, cache);
    device->Attend(shape, qkv, cache, sinks, out);
    device->EndPass();
    const Values values = device.Read(out);
    const auto middle = values.begin() + values.size() / 2;
    results[0].insert(results[0].end(), values.begin(), middle);
    results[1].insert(results[1].end(), middle, values.end());
  }
  results[0].insert(results[0].end(), results[1].begin(), results[1].end());
  return results[0];
}

// A bfloat16 key is off by up to 2^-9 and a split one by 2^-17, and scores here reach 10.
float AttentionTolerance(const Subject& subject) {
  const float exact = subject.split_operands ? 1.2e-4 : 1e-5;
  return subject.precision == Precision::kFloat32 ? exact : 3e-2;
}

TEST_P(BackendTest, Attention) {
  const float tolerance = AttentionTolerance(GetParam());
  for (const AttentionShape shape : {AttentionShape{3, 1, 64, 0},
                                     {2, 2, 6, 1},
                                     {7, 1, 24, 40},
                                     {4, 2, 80, slow() ? 100 : 270},
                                     {1, 1, 136, 0}}) {
    SCOPED_TRACE(shape.head_dim);
    const int length = !slow() ? 530 : (shape.head_dim == 64 ? 262 : 134);
    const Values whole = AttendInChunks(Tested(), shape, length, 0, length);
    ASSERT_TRUE(Near(whole, AttendInChunks(Plain(), shape, length, 0, length), tolerance));
    for (const int chunk : {1, 3, 7}) {
      if (slow() && chunk != (shape.heads == 3 ? 1 : 3)) continue;
      const int prompt = slow() ? length - 11 : 0;
      ASSERT_EQ(AttendInChunks(Tested(chunk == 3 ? 1 : 2), shape, length, prompt, chunk), whole)
          << chunk;
    }
  }
}

// The plain twin rounds its cache alike, so the tolerance is that of a bfloat16 cache.
TEST_P(BackendTest, AttentionOverAnFp8Cache) {
  if (precision() == Precision::kFloat32) GTEST_SKIP() << "float32 has no FP8 cache";
  for (AttentionShape shape :
       {AttentionShape{3, 1, 64, 0}, {7, 1, 22, 40}, {1, 1, 136, 0}, {2, 1, 128, 0}}) {
    SCOPED_TRACE(shape.head_dim);
    const int length = shape.head_dim == 64 ? 262 : 70;
    const Values unrounded = AttendInChunks(Plain(), shape, length, 0, length);
    const size_t bfloat16_bytes = Tested()->KvBytesPerPage(shape);
    shape.fp8_cache = true;
    EXPECT_LT(Tested()->KvBytesPerPage(shape), 0.6 * bfloat16_bytes);
    const Values whole = AttendInChunks(Tested(), shape, length, 0, length);
    ASSERT_TRUE(Near(whole, AttendInChunks(Plain(), shape, length, 0, length),
                     AttentionTolerance(GetParam())));
    EXPECT_FALSE(Near(whole, unrounded, AttentionTolerance(GetParam())));
    ASSERT_EQ(AttendInChunks(Tested(2), shape, length, length - 9, 2), whole);
  }
}

// The last rows are past a boundary of the keys' blocks, whose partial results then meet the sinks.
TEST_P(BackendTest, AttentionWithSinksOrTheWidestHeads) {
  for (const auto& [shape, length] : {std::pair{AttentionShape{2, 1, 8}, 259}, {{2, 1, 512}, 35}}) {
    SCOPED_TRACE(shape.head_dim);
    const Values whole = AttendInChunks(Tested(), shape, length, 0, length);
    ASSERT_TRUE(Near(whole, AttendInChunks(Plain(), shape, length, 0, length),
                     AttentionTolerance(GetParam())));
    ASSERT_EQ(AttendInChunks(Tested(2), shape, length, length - 4, 1), whole);
  }
}

TEST_P(BackendTest, AttentionThatSeesAhead) {
  const AttentionShape shape = {.heads = 3, .kv_heads = 1, .head_dim = 64, .sees_ahead = true};
  EXPECT_TRUE(Near(AttendInChunks(Tested(), shape, 39, 29, 7),
                   AttendInChunks(Plain(), shape, 39, 29, 7), AttentionTolerance(GetParam())));
}

TEST_P(BackendTest, AttentionOfDraftersLeavesKeysOut) {
  const AttentionShape plain = {.heads = 3, .kv_heads = 1, .head_dim = 64};
  std::vector<AttentionShape> shapes(3, plain);
  shapes[0].skipped_keys = 1;
  shapes[1].window = shapes[2].window = 9;
  shapes[1].block_window = shapes[2].block_window = true;
  shapes[2].sees_ahead = true;
  for (const AttentionShape& shape : shapes) {
    const Values tested = AttendInChunks(Tested(), shape, 77, 0, 7);
    const float tolerance = AttentionTolerance(GetParam());
    EXPECT_TRUE(Near(tested, AttendInChunks(Plain(), shape, 77, 0, 7), tolerance));
    EXPECT_FALSE(Near(tested, AttendInChunks(Plain(), plain, 77, 0, 7), tolerance));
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

void CheckProcessLogits(Device tested, Device plain, const std::vector<int>& vocab_sizes,
                        int trials) {
  std::mt19937 random(1);
  for (int trial = 0; trial < trials; ++trial) {
    const int vocab_size = vocab_sizes[trial % vocab_sizes.size()];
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
    if (trial % 7 == 0) job.candidates = std::min(vocab_size, 1 << random() % 10);
    job.sampled_top = trial % 4 < 2;
    job.ranks = trial % 11 > 2;
    // Every third trial has a second row, which is only scored.
    const std::array jobs = {
        job, RowJob{.given = trial % vocab_size, .top_logprobs = 2, .ranks = job.ranks}};
    const size_t count = trial % 3 == 0 ? 2 : 1;
    const auto process = [&](Device& device) {
      const Tensor row = device.Put(logits, vocab_size);
      const std::array rows = {row, row};
      return Must(
          device->ProcessLogits(std::span(rows).first(count), std::span(jobs).first(count)));
    };
    ASSERT_TRUE(process(tested) == process(plain)) << trial;
  }
}

TEST_P(BackendTest, ProcessLogitsHasTheHostsBits) {
  CheckProcessLogits(Tested(), Plain(), {1, 6, 33, 1000, 9001}, 400);
}

TEST_P(BackendTest, ProcessLogitsOfQwensVocabulary) {
  CheckProcessLogits(Tested(), Plain(), {151936}, slow() ? 4 : 12);
}

}  // namespace
}  // namespace tandem
