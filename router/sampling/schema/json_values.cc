#include "router/sampling/schema/json_values.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <compare>
#include <string>

#include "absl/numeric/int128.h"
#include "absl/strings/ascii.h"
#include "router/sampling/schema/step_budget.h"

namespace tandem {
namespace {

// A magnitude of digits * 10^exponent, where digits does not end in a zero unless it is 0.
struct Decimal {
  uint64_t digits = 0;
  int exponent = 0;
};

Decimal ToDecimal(const SortedJson& number) {
  Decimal decimal;
  if (number.is_number_float()) {
    std::array<char, 32> text{};  // Such as 1.25e-07.
    std::to_chars(text.data(), text.data() + text.size(), std::abs(number.get<double>()),
                  std::chars_format::scientific);
    const char* at = text.data();
    int count = 0;
    for (; *at != 'e'; ++at) {
      if (!absl::ascii_isdigit(*at)) continue;
      decimal.digits = decimal.digits * 10 + (*at - '0');
      ++count;
    }
    decimal.exponent = std::stoi(at + 1) - (count - 1);
  } else {
    decimal.digits = static_cast<uint64_t>(std::abs(ExactNumber(number)));
  }
  for (; decimal.digits != 0 && decimal.digits % 10 == 0; decimal.digits /= 10) ++decimal.exponent;
  return decimal;
}

// The library's own order compares large integers with floats inexactly, so is not transitive.
std::partial_ordering CompareValues(const SortedJson& a, const SortedJson& b) {
  if (a.is_number() && b.is_number()) return ExactNumber(a) <=> ExactNumber(b);
  if (a.type() != b.type()) return std::string_view(a.type_name()) <=> b.type_name();
  if (!a.is_structured()) return a <=> b;
  if (a.size() != b.size()) return a.size() <=> b.size();
  for (auto x = a.begin(), y = b.begin(); x != a.end(); ++x, ++y) {
    if (a.is_object() && x.key() != y.key()) return x.key() <=> y.key();
    if (const std::partial_ordering order = CompareValues(*x, *y); order != 0) return order;
  }
  return std::partial_ordering::equivalent;
}

}  // namespace

bool HasType(const SortedJson& value, std::string_view type) {
  if (type != "integer") return type == value.type_name();
  return value.is_number() && value.get<double>() == std::floor(value.get<double>());
}

long double ExactNumber(const SortedJson& number) { return number.get<long double>(); }

bool IsMultiple(const SortedJson& number, const SortedJson& step) {
  const Decimal dividend = ToDecimal(number);
  const Decimal divisor = ToDecimal(step);
  if (dividend.digits == 0) return true;
  if (dividend.exponent < divisor.exponent) return false;
  // The divisor has fewer than 64 factors of 2 or 5, so further zeros change nothing.
  const int zeros = std::min(dividend.exponent - divisor.exponent, 64);
  absl::uint128 remainder = dividend.digits % divisor.digits;
  for (int i = 0; i < zeros && remainder != 0; ++i) remainder = remainder * 10 % divisor.digits;
  return remainder == 0;
}

int64_t StringLength(std::string_view text) {
  return std::ranges::count_if(text, [](char c) { return (c & 0xC0) != 0x80; });
}

bool IsLess(const SortedJson& a, const SortedJson& b) { return CompareValues(a, b) < 0; }

int64_t StepsToCompare(const SortedJson& value) {
  if (value.is_string()) {
    return 1 + value.get_ref<const std::string&>().size() / StepBudget::kBytesPerStep;
  }
  int64_t steps = 1;
  if (!value.is_structured()) return steps;
  for (auto child = value.begin(); child != value.end(); ++child) {
    steps += StepsToCompare(*child);
    if (value.is_object()) steps += child.key().size() / StepBudget::kBytesPerStep;
  }
  return steps;
}

}  // namespace tandem
