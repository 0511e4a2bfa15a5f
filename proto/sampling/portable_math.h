#pragma once

// Elementary functions built from IEEE additions, multiplications and divisions alone, so that they
// give the same bits on every machine. libm's results vary with its version and the processor.
// Each is within a few units in the last place.

#include <array>
#include <cmath>  // Only for operations that are exact: frexp, ldexp, nearbyint.
#include <cstdint>
#include <numbers>

#include "proto/sampling/host_device.h"

namespace tandem::portable {

// ln((1 + s) / (1 - s)) for |s| < 0.18.
TANDEM_HOST_DEVICE inline double TwiceAtanh(double s) {
  const double square = s * s;
  double sum = 0;
  for (int k = 23; k >= 1; k -= 2) sum = sum * square + 1.0 / k;
  return 2 * s * sum;
}

// x > 0
TANDEM_HOST_DEVICE inline double Log(double x) {
  int exponent = 0;
  double mantissa = std::frexp(x, &exponent);
  if (mantissa < std::numbers::sqrt2 / 2) {
    mantissa *= 2;
    --exponent;
  }
  return exponent * std::numbers::ln2 + TwiceAtanh((mantissa - 1) / (mantissa + 1));
}

// x > -1
TANDEM_HOST_DEVICE inline double Log1p(double x) {
  return std::abs(x) < 0.25 ? TwiceAtanh(x / (2 + x)) : Log(1 + x);
}

// |x| < 700
TANDEM_HOST_DEVICE inline double Exp(double x) {
  constexpr double kHigh = 0x1.62e42fp-1;  // ln 2 in two parts; n * kHigh is exact.
  constexpr double kLow = 0x1.df473de6af279p-26;
  const double n = std::nearbyint(x * std::numbers::log2e);
  const double r = x - n * kHigh - n * kLow;
  double sum = 1;
  for (int k = 14; k >= 1; --k) sum = 1 + sum * r / k;
  return std::ldexp(sum, static_cast<int>(n));
}

struct SineCosine {
  double sine;
  double cosine;
};

// Absolute error below 1e-12 for |x| < 2^26.
TANDEM_HOST_DEVICE inline SineCosine SinCos(double x) {
  constexpr double kHigh = 0x1.921fb5p0;  // pi / 2 in two parts; n * kHigh is exact.
  constexpr double kLow = 0x1.110b4611a6263p-26;
  const double n = std::nearbyint(x * (2 / std::numbers::pi));
  const double r = x - n * kHigh - n * kLow;
  const double square = r * r;
  double sine = 1;
  double cosine = 1;
#ifndef __CUDACC__
#pragma GCC unroll 7
#endif
  for (int k = 14; k >= 2; k -= 2) {
    sine = 1 - sine * square * (1.0 / (k * (k + 1)));
    cosine = 1 - cosine * square * (1.0 / (k * (k - 1)));
  }
  sine *= r;
  switch (static_cast<int64_t>(n) & 3) {
    case 0:
      return {sine, cosine};
    case 1:
      return {cosine, -sine};
    case 2:
      return {-sine, -cosine};
    default:
      return {-cosine, sine};
  }
}

// The float32 exponential decides what is sampled: every backend evaluates these very
// operations, unfused. It is 0 below kExpMin, and its argument is clamped to kExpMax.
inline constexpr float kExpMin = -87.0F;
inline constexpr float kExpMax = 88.0F;
inline constexpr float kLog2E = 1.44269504F;
inline constexpr float kLn2High = 0.693359375F;
inline constexpr float kLn2Low = -2.12194440e-4F;
inline constexpr std::array<float, 8> kExpSeries = {1.0F / 5040, 1.0F / 720, 1.0F / 120, 1.0F / 24,
                                                    1.0F / 6,    1.0F / 2,   1.0F,       1.0F};

TANDEM_HOST_DEVICE inline float ExpFloat(float x) {
  if (x < kExpMin) return 0;
  if (std::isnan(x)) return x;  // It has no integer part to scale by.
  if (x > kExpMax) x = kExpMax;
  const float n = std::nearbyint(x * kLog2E);
  const float r = x - n * kLn2High - n * kLn2Low;
  float sum = 0;
  constexpr auto kSeries = kExpSeries;  // A kernel cannot refer to the host's array.
  for (const float coefficient : kSeries) sum = sum * r + coefficient;
  return std::ldexp(sum, static_cast<int>(n));
}

}  // namespace tandem::portable
