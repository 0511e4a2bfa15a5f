#pragma once

// The scalar arithmetic of logit processing. Every filter keeps the tokens whose processed logit z
// is at or above some floor.

#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>

#include "proto/sampling/portable_math.h"

namespace tandem {

// As a floor, this keeps every token that is not masked.
inline constexpr float kKeepAll = std::numeric_limits<float>::lowest();
inline constexpr float kMassScale = 0x1p40F;

// Probability mass as an integer, round(2^40 * exp(z)), so that the order of a sum cannot matter.
TANDEM_HOST_DEVICE inline uint64_t Mass(float z) {
  return static_cast<uint64_t>(std::nearbyint(portable::ExpFloat(z) * kMassScale));
}

TANDEM_HOST_DEVICE inline float LogOfMass(uint64_t mass) {
  return static_cast<float>(portable::Log(static_cast<double>(mass) / kMassScale));
}

// The least float that is not below `value`.
TANDEM_HOST_DEVICE inline float RoundUp(double value) {
  if (value <= kKeepAll) return kKeepAll;
  const auto nearest = static_cast<float>(value);
  return nearest >= value ? nearest : nextafterf(nearest, std::numeric_limits<float>::infinity());
}

// Surprise is (lse - z) / ln 2, and may be at most mu. A floor above 0 keeps nothing.
TANDEM_HOST_DEVICE inline float MirostatFloor(uint64_t total_mass, double mu) {
  const double floor = LogOfMass(total_mass) - mu * std::numbers::ln2;
  return RoundUp(floor < 1 ? floor : 1);
}

inline float MinPFloor(float min_p) { return min_p > 0 ? RoundUp(portable::Log(min_p)) : kKeepAll; }

// A token stays if strictly better survivors hold at most this mass.
TANDEM_HOST_DEVICE inline uint64_t TopPLimit(uint64_t surviving_mass, float top_p) {
  return static_cast<uint64_t>(top_p * static_cast<double>(surviving_mass));
}

// The logit of a token that was output `count` times, or only seen in the prompt if that is 0.
TANDEM_HOST_DEVICE inline float Penalize(float x, int count, float repeat, float frequency,
                                         float presence) {
  x = x > 0 ? x / repeat : x * repeat;
  return count > 0 ? x - (static_cast<float>(count) * frequency + presence) : x;
}

}  // namespace tandem
