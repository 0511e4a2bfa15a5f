#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "proto/runtime/files.h"
#include "router/sampling/grammar/regex_to_ebnf.h"

// The formats of JSON Schema's strings, and the ranges of its numbers.
namespace tandem {

inline constexpr int64_t kIntegerLimit = 999'999'999'999'999'999;

// What a string's pattern and format ask for.
struct StringPattern {
  std::string regex;   // Empty if they ask for nothing.
  std::string source;  // For errors.
};

absl::StatusOr<StringPattern> ReadPattern(const Json& schema, Count length,
                                          const std::string& path);

absl::Status EmptyRange(const std::string& path, std::string_view what);

// The least (`sign` 1) or greatest (-1) integer that a bound allows, clamped to just past the
// limit.
int64_t IntegerBound(const Json& bound, int sign, bool exclusive);

// An EBNF expression for the numbers within the schema's bounds.
absl::StatusOr<std::string> NumberExpression(const Json& schema, const std::string& path);

}  // namespace tandem
