#include "proto/contract/portable_math.h"

#include <algorithm>
#include <cmath>  // Only for operations that are exact: frexp, ldexp, nearbyint.
#include <numbers>

namespace tandem::portable {
namespace {

// ln((1 + s) / (1 - s)) for |s| < 0.18.
double TwiceAtanh(double s) {
  const double square = s * s;
  double sum = 0;
  for (int k = 23; k >= 1; k -= 2) sum = sum * square + 1.0 / k;
  return 2 * s * sum;
}

}  // namespace

double Log(double x) {
  int exponent = 0;
  double mantissa = std::frexp(x, &exponent);
  if (mantissa < std::numbers::sqrt2 / 2) {
    mantissa *= 2;
    --exponent;
  }
  return exponent * std::numbers::ln2 + TwiceAtanh((mantissa - 1) / (mantissa + 1));
}

double Log1p(double x) { return std::abs(x) < 0.25 ? TwiceAtanh(x / (2 + x)) : Log(1 + x); }

double Exp(double x) {
  constexpr double kHigh = 0x1.62e42fp-1;  // ln 2 in two parts; n * kHigh is exact.
  constexpr double kLow = 0x1.df473de6af279p-26;
  const double n = std::nearbyint(x * std::numbers::log2e);
  const double r = x - n * kHigh - n * kLow;
  double sum = 1;
  for (int k = 14; k >= 1; --k) sum = 1 + sum * r / k;
  return std::ldexp(sum, static_cast<int>(n));
}

SineCosine SinCos(double x) {
  constexpr double kHigh = 0x1.921fb5p0;  // pi / 2 in two parts; n * kHigh is exact.
  constexpr double kLow = 0x1.110b4611a6263p-26;
  const double n = std::nearbyint(x * (2 / std::numbers::pi));
  const double r = x - n * kHigh - n * kLow;
  const double square = r * r;
  double sine = 1;
  double cosine = 1;
#pragma GCC unroll 7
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

float ExpFloat(float x) {
  if (x < kExpMin) return 0;
  x = std::min(x, kExpMax);
  const float n = std::nearbyint(x * kLog2E);
  const float r = x - n * kLn2High - n * kLn2Low;
  float sum = 0;
  for (const float coefficient : kExpSeries) sum = sum * r + coefficient;
  return std::ldexp(sum, static_cast<int>(n));
}

}  // namespace tandem::portable
