#include "engine/checkpoint/int4.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <vector>

#include "absl/log/check.h"
#include "kernels/formats/convert.h"

namespace tandem {
namespace {

constexpr int kGroupsInBlock = kBlockColumns / kScaleGroup;
constexpr int kRefits = 3;

// A value for each group of a block. Loops run across the groups, so the compiler can vectorise
// them without changing the order of any sum.
using ByGroup = std::array<float, kGroupsInBlock>;
using BlockOfWeights = std::array<ByGroup, kScaleGroup>;

// Code c of a group stands for c * scale + offset.
struct LevelFit {
  float top_code;
  ByGroup scales;
  ByGroup offsets;
};

BlockOfWeights NearestCodes(const BlockOfWeights& weights, const LevelFit& fit) {
  constexpr float kRounder = 0x1.8p23F;  // Adding it leaves no fraction.
  const float top_code = fit.top_code;
  ByGroup inverses;
  for (int g = 0; g < kGroupsInBlock; ++g) {
    inverses[g] = std::isnormal(fit.scales[g]) ? 1 / fit.scales[g] : 0;
  }
  BlockOfWeights codes;
  for (int i = 0; i < kScaleGroup; ++i) {
    for (int g = 0; g < kGroupsInBlock; ++g) {
      const float code = (weights[i][g] - fit.offsets[g]) * inverses[g] + kRounder - kRounder;
      const float not_negative = code > 0 ? code : 0;  // NaN becomes 0 too.
      codes[i][g] = not_negative < top_code ? not_negative : top_code;
    }
  }
  return codes;
}

LevelFit FitToRange(const BlockOfWeights& weights, float top_code) {
  ByGroup least = weights[0];
  ByGroup most = weights[0];
  for (const ByGroup& row : weights) {
    for (int g = 0; g < kGroupsInBlock; ++g) {
      least[g] = row[g] < least[g] ? row[g] : least[g];
      most[g] = row[g] > most[g] ? row[g] : most[g];
    }
  }
  LevelFit fit = {.top_code = top_code, .offsets = least};
  for (int g = 0; g < kGroupsInBlock; ++g) fit.scales[g] = (most[g] - least[g]) / top_code;
  return fit;
}

// The line through the weights, against the codes that `fit` gives them.
void Refit(const BlockOfWeights& weights, LevelFit& fit) {
  const BlockOfWeights codes = NearestCodes(weights, fit);
  ByGroup code_sums = {};
  ByGroup square_sums = {};
  ByGroup weight_sums = {};
  ByGroup product_sums = {};
  for (int i = 0; i < kScaleGroup; ++i) {
    for (int g = 0; g < kGroupsInBlock; ++g) {
      code_sums[g] += codes[i][g];
      square_sums[g] += codes[i][g] * codes[i][g];
      weight_sums[g] += weights[i][g];
      product_sums[g] += codes[i][g] * weights[i][g];
    }
  }
  for (int g = 0; g < kGroupsInBlock; ++g) {
    const float spread = kScaleGroup * square_sums[g] - code_sums[g] * code_sums[g];
    if (spread > 0) {
      fit.scales[g] = (kScaleGroup * product_sums[g] - code_sums[g] * weight_sums[g]) / spread;
    }
    fit.offsets[g] = (weight_sums[g] - fit.scales[g] * code_sums[g]) / kScaleGroup;
  }
}

// Stores the first `count` numbers as bytes, and the float16 that multiplies them. It leaves in
// `numbers` what they then stand for.
void StoreInTwoLevels(ByGroup& numbers, int count, std::byte* bytes, std::byte* block_factor) {
  constexpr float kLargestByte = 127;
  constexpr float kLeastFloat16 = 0x1p-24F;
  float largest = 0;
  for (const float number : numbers) {
    largest = std::isfinite(number) ? std::max(largest, std::abs(number)) : NAN;
  }
  // The addend keeps a subnormal factor from being rounded down.
  StoreScale(largest / kLargestByte + kLeastFloat16, ScaleType::kFloat16, block_factor);
  const float factor = LoadScale(ScaleType::kFloat16, block_factor);
  for (int g = 0; g < count; ++g) {
    const float steps = std::isfinite(factor) ? std::round(numbers[g] / factor) : 0;
    const float byte = std::clamp(steps, -kLargestByte, kLargestByte);
    bytes[g] = static_cast<std::byte>(static_cast<int>(byte));
    numbers[g] = byte * factor;
  }
}

void FitRow(const MatrixShape& shape, const float* values, uint8_t* codes, std::byte* row) {
  for (int first = 0; first < shape.columns; first += kBlockColumns) {
    const int count = std::min(kBlockColumns, shape.columns - first);
    BlockOfWeights weights;
    for (int i = 0; i < kBlockColumns; ++i) {  // A short block repeats its last weight.
      weights[i % kScaleGroup][i / kScaleGroup] = values[first + std::min(i, count - 1)];
    }
    LevelFit fit = FitToRange(weights, (1 << TraitsOf(shape.type).bits) - 1);
    for (int round = 0; round < kRefits; ++round) Refit(weights, fit);

    const auto place = [&](RowFactor which) {
      const FactorLayout factor = shape.factor(which);
      return row + shape.factor_start(which) + first / factor.columns * SizeOf(factor.type);
    };
    const int groups = (count + kScaleGroup - 1) / kScaleGroup;
    StoreInTwoLevels(fit.scales, groups, place(kGroupScale), place(kBlockScale));
    StoreInTwoLevels(fit.offsets, groups, place(kGroupOffset), place(kBlockOffset));
    const BlockOfWeights nearest = NearestCodes(weights, fit);
    for (int i = 0; i < count; ++i) {
      codes[first + i] = static_cast<uint8_t>(nearest[i % kScaleGroup][i / kScaleGroup]);
    }
  }
  PackCodes(shape, codes, row);
}

}  // namespace

void QuantizeRowsByFitting(const MatrixShape& shape, std::span<const float> values,
                           std::span<std::byte> out) {
  CHECK_EQ(shape.scale_columns, kScaleGroup);
  std::vector<uint8_t> codes(shape.scales_per_row() * kScaleGroup);
  for (size_t row = 0; row < values.size() / shape.columns; ++row) {
    FitRow(shape, &values[row * shape.columns], codes.data(), &out[row * shape.row_bytes()]);
  }
}

}  // namespace tandem
