#pragma once

// The types in which matrices are held, and the one table that describes them. Every stored format
// converts to one of these without loss, and kernels work from the traits, not from the type.
//
// A quantised weight is
//
//   level(code) * (scale * block scale) + offset * block offset
//
// where a group of neighbouring columns shares a scale and an offset, and a block of groups shares
// the other two. A type leaves out the factors that it does not need.

#include <array>
#include <cstddef>
#include <cstdint>

namespace tandem {

enum class DType {
  kFloat32,
  kFloat16,
  kBFloat16,
  // The quantised types, for matrices only. The levels of these two are floating-point numbers,
  kFloat8,  // of which none may be NaN,
  kMxFloat4,
  // and those of the rest are integers.
  kInt8,
  kInt4,
  kInt4Zero,
  kInt4Min,
  kInt4K,
  kInt5,
  kInt5Min,
  kInt5K,
  kInt6K,
  kTable4,
  kTable4K,
  kNvFloat4,
};

constexpr bool IsQuantized(DType type) { return type >= DType::kFloat8; }
constexpr bool HasIntegerLevels(DType type) { return type >= DType::kInt8; }

// How a scale or an offset is stored.
enum class ScaleType : uint8_t {
  kNone,
  kFloat32,
  kFloat16,
  kBFloat16,
  kInt8,
  kE4M3,
  kE8M0,
  kAnyFloat,  // In traits only: one of the three floats, as MatrixShape::scale_type says.
};

constexpr int SizeOf(ScaleType type) {
  if (type == ScaleType::kNone) return 0;
  if (type == ScaleType::kFloat32) return 4;
  return type == ScaleType::kFloat16 || type == ScaleType::kBFloat16 ? 2 : 1;
}

// The factors of the formula above, in the order in which a row holds them.
enum RowFactor : uint8_t { kGroupScale, kGroupOffset, kBlockScale, kBlockOffset, kFactorCount };

inline constexpr int kBlockColumns = 256;

using LevelTable = std::array<int8_t, 16>;

// Those of ggml's IQ4 types, which lie closer together near zero.
inline constexpr LevelTable kNonLinearLevels = {-127, -104, -83, -65, -49, -35, -22, -10,
                                                1,    13,   25,  38,  53,  69,  89,  113};
// Twice the values of E2M1, so that they are integers.
inline constexpr LevelTable kDoubledFloat4Levels = {0, 1,  2,  3,  4,  6,  8,  12,
                                                    0, -1, -2, -3, -4, -6, -8, -12};

struct TypeTraits {
  const char* name;
  int bits;  // Of a value or a code.
  std::array<ScaleType, kFactorCount> factors = {};
  int zero_code = 0;                  // An integer level is its code less this,
  const LevelTable* table = nullptr;  // or else its code's entry here.
  int least_group = 32;               // The fewest columns that may share a scale.
  bool offset_in_steps = false;       // The group's scale stands in for the block offset.
  bool row_is_block = false;          // Otherwise a block has kBlockColumns.
};

// In the order of DType. docs/weights.md lists the stored formats that each holds.
inline constexpr auto kTypeTraits = [] {
  using enum ScaleType;
  constexpr std::array kScaleOnly = {kAnyFloat, kNone, kNone, kNone};
  constexpr std::array kScaleAndMin = {kFloat16, kFloat16, kNone, kNone};
  constexpr std::array kTwoScales = {kInt8, kNone, kFloat16, kNone};
  constexpr std::array kTwoScalesAndMins = {kInt8, kInt8, kFloat16, kFloat16};
  return std::to_array<TypeTraits>({
      {"f32", 32},
      {"f16", 16},
      {"bf16", 16},
      {"fp8", 8, {kFloat32}},
      {"mxfp4", 4, {kE8M0}},
      {"int8", 8, kScaleOnly, 128},
      {"int4", 4, kScaleOnly, 8},
      {.name = "int4z",
       .bits = 4,
       .factors = {kAnyFloat, kInt8},
       .zero_code = 8,
       .offset_in_steps = true},
      {"int4m", 4, kScaleAndMin},
      {"int4k", 4, kTwoScalesAndMins},
      {"int5", 5, kScaleOnly, 16},
      {"int5m", 5, kScaleAndMin},
      {"int5k", 5, kTwoScalesAndMins},
      {.name = "int6k", .bits = 6, .factors = kTwoScales, .zero_code = 32, .least_group = 16},
      {.name = "table4", .bits = 4, .factors = kScaleOnly, .table = &kNonLinearLevels},
      {.name = "table4k", .bits = 4, .factors = kTwoScales, .table = &kNonLinearLevels},
      {.name = "nvfp4",
       .bits = 4,
       .factors = {kE4M3, kNone, kFloat32},
       .table = &kDoubledFloat4Levels,
       .least_group = 16,
       .row_is_block = true},
  });
}();
static_assert(kTypeTraits.size() == static_cast<size_t>(DType::kNvFloat4) + 1);

constexpr const TypeTraits& TraitsOf(DType type) { return kTypeTraits[static_cast<size_t>(type)]; }
constexpr const char* NameOf(DType type) { return TraitsOf(type).name; }

// Of one value of a type that is not quantised.
constexpr size_t SizeOf(DType type) { return type == DType::kFloat32 ? 4 : 2; }

}  // namespace tandem
