#pragma once

// Elementary functions built from IEEE additions, multiplications and divisions alone, so that they
// give the same bits on every machine. libm's results vary with its version and the processor.

#include <array>
#include <cstdint>

namespace tandem::portable {

// Each is within a few units in the last place.
double Log(double x);    // x > 0
double Log1p(double x);  // x > -1
double Exp(double x);    // |x| < 700

struct SineCosine {
  double sine;
  double cosine;
};
// Absolute error below 1e-12 for |x| < 2^26.
SineCosine SinCos(double x);

// The float32 exponential is part of the sampling contract: every backend evaluates these very
// operations, unfused. It is 0 below kExpMin, and its argument is clamped to kExpMax.
inline constexpr float kExpMin = -87.0F;
inline constexpr float kExpMax = 88.0F;
inline constexpr float kLog2E = 1.44269504F;
inline constexpr float kLn2High = 0.693359375F;
inline constexpr float kLn2Low = -2.12194440e-4F;
inline constexpr std::array<float, 8> kExpSeries = {1.0F / 5040, 1.0F / 720, 1.0F / 120, 1.0F / 24,
                                                    1.0F / 6,    1.0F / 2,   1.0F,       1.0F};
float ExpFloat(float x);

}  // namespace tandem::portable
