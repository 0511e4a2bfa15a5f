#pragma once

// What JSON Schema asks about single values.

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string_view>

namespace tandem {

// JSON whose keys are sorted. Look-up is quick, and equality ignores their order.
using SortedJson = nlohmann::json;

// A number without a fraction is an integer, however it is written.
bool HasType(const SortedJson& value, std::string_view type);

// Exact for every integer of 64 bits, which a double is not.
long double ExactNumber(const SortedJson& number);

// Takes both numbers as their shortest decimals, so that 0.3 is a multiple of 0.1.
bool IsMultiple(const SortedJson& number, const SortedJson& step);

// In code points.
int64_t StringLength(std::string_view text);

// A strict weak order in which only values that JSON Schema calls equal are equivalent.
bool IsLess(const SortedJson& a, const SortedJson& b);

// About the steps that comparing `value` with another can take.
int64_t StepsToCompare(const SortedJson& value);

}  // namespace tandem
