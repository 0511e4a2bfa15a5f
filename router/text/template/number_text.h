#pragma once

#include <array>
#include <charconv>
#include <string>

#include "router/text/template/value.h"

// Numbers as Python writes them.
namespace tandem::jinja {

inline constexpr int kMaxPrecision = 100;

// `base` is at most 16.
std::string Digits(Int integer, int base = 10);

// repr(number).
std::string FloatRepr(double number);

// `options` are std::to_chars's.
template <typename... Options>
std::string FloatChars(double number, Options... options) {
  std::array<char, 512> buffer{};  // The longest is 309 digits and kMaxPrecision decimals.
  return {buffer.data(), std::to_chars(buffer.begin(), buffer.end(), number, options...).ptr};
}

}  // namespace tandem::jinja
