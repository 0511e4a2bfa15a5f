// From AVX2 up every vector target gives the same bits, whatever the values.

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <array>
#include <bit>
#include <random>

#include "absl/crc/crc32c.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/ops/heads.h"
#include "tests/kernels/random_matrix.h"

namespace tandem {
namespace {

// The least and the greatest biased exponent. 0 is that of the subnormals, and 254 the last.
using Exponents = std::pair<uint32_t, uint32_t>;

// Pairs whose products are ordinary, subnormal, about the least normal, and about the greatest.
constexpr std::array<std::pair<Exponents, Exponents>, 7> kRanges = {{{{120, 130}, {120, 130}},
                                                                     {{0, 3}, {240, 250}},
                                                                     {{240, 250}, {0, 3}},
                                                                     {{55, 68}, {55, 68}},
                                                                     {{0, 6}, {124, 129}},
                                                                     {{184, 190}, {184, 190}},
                                                                     {{0, 254}, {0, 130}}}};

Values WildValues(size_t count, Exponents exponents, std::mt19937& random) {
  Values values(count);
  for (float& value : values) {
    const uint32_t exponent = exponents.first + random() % (exponents.second - exponents.first + 1);
    uint32_t bits = (random() & 0x807FFFFF) | exponent << 23;
    if (random() % 8 == 0) bits = (bits & 0xFFFF0000) | 0x8000;  // Midway between two bfloat16s.
    value = std::bit_cast<float>(bits);
  }
  return values;
}

// One target's operations on wild values, and a hash of all that they give.
class WildRun {
 public:
  explicit WildRun(Precision precision) : device_(NewCpuBackend(precision, 2)) {}

  void Products(Exponents of_inputs, Exponents of_weights) {
    for (const DType type : {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kFloat8,
                             DType::kMxFloat4, DType::kInt8}) {
      for (const bool gated : {false, true}) {
        const MatrixShape shape = {.rows = 38, .columns = 96, .type = type, .gated = gated};
        const auto weights =
            IsQuantized(type) ? RandomMatrix(device_, shape, 1)
                              : device_.PutMatrix(WildValues(38 * 96, of_weights, random_), shape);
        const Tensor in = Wild(15, 96, of_inputs);
        const Tensor bias = gated ? Wild(1, 38, of_inputs) : Tensor();
        for (const int chunk : {1, 15}) Note(MultiplyInChunks(device_, in, *weights, bias, chunk));
      }
    }
  }

  void IntegerProducts(Exponents of_inputs, Exponents /*of_weights*/) {
    for (auto type = DType::kInt8; type <= DType::kNvFloat4;
         type = DType{static_cast<int>(type) + 1}) {
      const MatrixShape shape = {.rows = 38,
                                 .columns = 288,
                                 .type = type,
                                 .scale_columns = TraitsOf(type).least_group,
                                 .scale_type = ScaleType::kFloat16};
      const auto weights = device_.PutRows(RandomCodes(shape, 1, /*fine_scales=*/true), shape);
      const Tensor in = Wild(15, shape.columns, of_inputs);
      const Tensor bias = Wild(1, shape.rows, of_inputs);
      for (const int chunk : {1, 15}) Note(MultiplyInChunks(device_, in, *weights, bias, chunk));
    }
  }

  void Norms(Exponents of_inputs, Exponents of_weights) {
    for (const int columns : {3, 8, 24, 77, 1000}) {
      const Tensor in = Wild(4, columns, of_inputs);
      const Tensor weight = Wild(1, columns, of_weights);
      const Tensor out = device_.Poisoned(4, columns);
      device_->RmsNorm(in, weight, 1e-40F, out);
      Note(device_.Read(out));
      device_->heads().Normalize(Heads::Of(in), weight, weight, 1e-40F, Heads::Of(out));
      Note(device_.Read(out));
    }
  }

  // The queries have the first exponents, and the keys and values the second.
  void Attention(Exponents of_queries, Exponents of_keys) {
    constexpr int kRows = 41;
    constexpr int kDim = 20;
    const AttentionShape shape = {.heads = 2, .kv_heads = 1, .head_dim = kDim, .window = 29};
    const Tensor qkv = Wild(kRows, 4 * kDim, of_keys);
    device_->CopyColumns(Wild(kRows, 2 * kDim, of_queries), 0, qkv, 0, 2 * kDim);
    const std::array<int32_t, 3> pages = {2, 0, 1};
    const size_t page_bytes = device_->KvBytesPerPage(shape);
    const auto memory = Must(device_->Allocate(pages.size() * page_bytes));
    const KvView cache = {memory->data(), page_bytes};
    const std::array<RowRange, 1> ranges = {{{0, kRows, 0, pages}}};
    const Tensor out = device_.Poisoned(kRows, 2 * kDim);
    device_->BeginPass(ranges);
    device_->RotateAndStore(shape, {}, Wild(kRows, 8, {120, 126}), qkv, cache);
    device_->Attend(shape, qkv, cache, {}, out);
    device_->EndPass();
    Note(device_.Read(out));
  }

  uint32_t hash() const { return static_cast<uint32_t>(hash_); }
  int subnormals() const { return subnormals_; }

 private:
  Tensor Wild(int rows, int columns, Exponents exponents) {
    return device_.Put(WildValues(size_t{1} * rows * columns, exponents, random_), columns);
  }

  // A NaN in the logits is an error, so which NaN it is does not matter.
  void Note(Values values) {
    for (float& value : values) {
      if (std::isnan(value)) value = NAN;
      subnormals_ += std::fpclassify(value) == FP_SUBNORMAL ? 1 : 0;
    }
    hash_ = absl::ExtendCrc32c(
        hash_, {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)});
  }

  Device device_;
  std::mt19937 random_{1};
  absl::crc32c_t hash_{0};
  int subnormals_ = 0;
};

// The hashes are recorded so that a processor with a single target is held to them too. They may
// change only together with kArithmeticVersion.
void ExpectHashes(void (WildRun::*operation)(Exponents, Exponents), uint32_t in_float32,
                  uint32_t in_bfloat16) {
  hwy::SetSupportedTargetsForTest(0);
  std::vector<int64_t> targets = hwy::SupportedAndGeneratedTargets();
  std::erase_if(targets, [](int64_t target) { return target > HWY_AVX2; });
  if (targets.empty()) GTEST_SKIP() << "this build or processor has no target with FMA";
  for (const int64_t target : targets) {
    hwy::SetSupportedTargetsForTest(target);
    for (const Precision precision : {Precision::kFloat32, Precision::kBFloat16}) {
      WildRun run(precision);
      for (const auto& [first, second] : kRanges) (run.*operation)(first, second);
      EXPECT_EQ(run.hash(), precision == Precision::kFloat32 ? in_float32 : in_bfloat16)
          << hwy::TargetName(target);
      EXPECT_GT(run.subnormals(), 0);
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(VectorTargets, AgreeOnProducts) { ExpectHashes(&WildRun::Products, 3525226866, 1025553246); }
TEST(VectorTargets, AgreeOnIntegerLevels) {
  ExpectHashes(&WildRun::IntegerProducts, 4082625054, 2983769921);
}
TEST(VectorTargets, AgreeOnNorms) { ExpectHashes(&WildRun::Norms, 3264603904, 3264603904); }
TEST(VectorTargets, AgreeOnAttention) { ExpectHashes(&WildRun::Attention, 3495248507, 1582408175); }

}  // namespace
}  // namespace tandem
