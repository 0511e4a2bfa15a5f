#include "engine/checkpoint/synthetic.h"

#include <cmath>
#include <cstring>
#include <map>
#include <tuple>
#include <utility>

#include "absl/crc/crc32c.h"
#include "absl/status/status_macros.h"
#include "kernels/formats/convert.h"

namespace tandem {
namespace {

// Each row is a copy of a run of a small random pool, so weights come at the speed of memcpy. There
// are more starts than any vocabulary has rows, and an odd stride visits them all.
constexpr uint32_t kStarts = 1 << 18;
constexpr uint32_t kRowStride = 40503;

constexpr float kVectorRange = 0.25;
constexpr std::byte kFloat8Mask{0xBF};  // Keeps codes below 2, and so away from NaN.

// Of the levels of random codes.
float CodeDeviation(DType type) {
  if (type == DType::kFloat8) return 0.6;
  if (type == DType::kMxFloat4) return 2.9;
  if (type == DType::kNvFloat4) return 5.8;
  return (1 << TraitsOf(type).bits) / std::sqrt(12.0F);
}

uint32_t Scramble(uint64_t x) {
  x = (x + 1) * 0x9E3779B97F4A7C15;
  x = (x ^ x >> 32) * 0xD6E8FEB86659FD93;
  return (x ^ x >> 32) * 0xD6E8FEB86659FD93 >> 32;
}

// In [-1, 1).
float Uniform(uint64_t x) { return static_cast<int32_t>(Scramble(x)) * 0x1p-31F; }

uint32_t Seed(const std::string& name) {
  return Scramble(static_cast<uint32_t>(absl::ComputeCrc32c(name)));
}

// Makes products keep the size of their inputs.
float Deviation(const TensorWindow& window) {
  return 1 / std::sqrt(static_cast<float>(window.columns.whole));
}

class SyntheticWeights : public WeightSource {
 public:
  explicit SyntheticWeights(Quantization quantization) : quantization_(std::move(quantization)) {}

  bool Has(const std::string& /*name*/) const override { return true; }
  bool Has(const std::string& /*name*/, const Extents& /*extents*/) const override { return true; }

  absl::StatusOr<StoredRows> Open(const TensorWindow& window) override {
    ASSIGN_OR_RETURN(const MatrixShape shape, ShapeOf(window));
    return StoredRows{shape, [=, this](int first, std::span<std::byte> out) {
                        Fill(window, shape, window.first_row + first, out);
                        return absl::OkStatus();
                      }};
  }

  // Each row counts on from a random start, so its indices differ.
  absl::StatusOr<std::vector<int64_t>> ReadIndices(const std::string& name, const Extents& extents,
                                                   int end) override {
    const uint64_t seed = Seed(name);
    const int64_t columns = extents.back();
    std::vector<int64_t> indices(ElementCount(extents));
    for (size_t i = 0; i < indices.size(); ++i) {
      indices[i] = (Scramble(seed + i / columns) + i % columns) % end;
    }
    return indices;
  }

 private:
  absl::StatusOr<MatrixShape> ShapeOf(const TensorWindow& window) const {
    const std::string& name = window.name;
    const size_t rank = window.extents.size();
    const bool is_matrix =
        rank == 2 ? name.ends_with(".weight") : rank == 3 && name.ends_with("_proj");
    const auto scheme = is_matrix ? quantization_.PlannedScheme(ModuleOf(name)) : std::nullopt;
    if (scheme) return scheme->ShapeOf(window);
    return MatrixShape{window.rows, window.columns.count,
                       rank == 1 ? DType::kFloat32 : DType::kBFloat16};
  }

  const std::vector<std::byte>& Pool(const TensorWindow& window, DType type) {
    const bool is_vector = window.extents.size() == 1;
    const float mean = is_vector && window.name.ends_with(".weight") ? 1 : 0;
    std::vector<std::byte>& pool = pools_[{type, window.columns.whole, mean}];
    if (!pool.empty()) return pool;
    const size_t size = IsQuantized(type) ? 1 : SizeOf(type);
    const float range = is_vector ? kVectorRange : std::sqrt(3.0F) * Deviation(window);
    pool.resize(size * (Starts(window) + window.columns.whole + kScaleGroup));
    for (size_t i = 0; i < pool.size() / size; ++i) {
      if (IsQuantized(type)) {
        pool[i] = static_cast<std::byte>(Scramble(i));
        if (type == DType::kFloat8) pool[i] &= kFloat8Mask;
      } else {
        StoreValue(mean + range * Uniform(i), type, &pool[i * size]);
      }
    }
    return pool;
  }

  // A vector has a single row, and so needs few.
  static uint32_t Starts(const TensorWindow& window) {
    return window.extents.size() == 1 ? kStarts / 64 : kStarts;
  }

  void Fill(const TensorWindow& window, const MatrixShape& shape, int64_t row,
            std::span<std::byte> out) {
    const std::vector<std::byte>& pool = Pool(window, shape.type);
    const uint32_t seed = Seed(window.name);
    const size_t size = IsQuantized(shape.type) ? 1 : SizeOf(shape.type);
    const size_t skipped = window.columns.first * shape.value_bytes() / shape.columns;
    for (; !out.empty(); ++row, out = out.subspan(shape.row_bytes())) {
      const std::byte* run = &pool[(seed + row * kRowStride) % Starts(window) * size];
      std::memcpy(out.data(), run + skipped, shape.value_bytes());
      if (IsQuantized(shape.type)) FillScales(window, shape, run, &out[shape.value_bytes()]);
    }
  }

  // `random` has a byte for each scale.
  static void FillScales(const TensorWindow& window, const MatrixShape& shape,
                         const std::byte* random, std::byte* out) {
    const int count = shape.scales_per_row();
    if (shape.type == DType::kMxFloat4) {
      const int exponent = 127 + std::ilogb(Deviation(window) / CodeDeviation(shape.type));
      for (int i = 0; i < count; ++i) {
        out[i] = static_cast<std::byte>(exponent + (std::to_integer<int>(random[i]) & 1));
      }
      return;
    }
    const bool doubled_float4 = shape.type == DType::kNvFloat4;
    const float usual = Deviation(window) / CodeDeviation(shape.type);
    for (int i = 0; i < count; ++i) {
      const int step = std::to_integer<int>(random[i]) % 16;
      if (doubled_float4) {
        out[i] = static_cast<std::byte>(0x34 + step / 2);  // From 0.75 to 1.375.
      } else {
        StoreScale(usual * (0.75F + step / 32.0F), shape.factor(kGroupScale).type,
                   out + i * shape.scale_size());
      }
    }
    out += count * shape.scale_size();
    if (doubled_float4) StoreScale(usual, ScaleType::kFloat32, out);
    for (int i = 0; i < shape.factor(kGroupOffset).count; ++i) out[i] = random[i] & std::byte{1};
  }

  Quantization quantization_;
  std::map<std::tuple<DType, int, float>, std::vector<std::byte>> pools_;  // Type, columns, mean.
};

}  // namespace

std::unique_ptr<WeightSource> NewSyntheticWeights(const Quantization& quantization) {
  return std::make_unique<SyntheticWeights>(quantization);
}

}  // namespace tandem
