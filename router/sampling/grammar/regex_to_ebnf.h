#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace tandem {

// An inclusive range of lengths or of repetitions.
struct Count {
  static constexpr int64_t kUnbounded = 1'000'000'000;

  int64_t min = 0;
  int64_t max = kUnbounded;
};

// EBNF for the group `element`, `count` times over.
std::string EbnfRepeat(std::string_view element, Count count);

// EBNF for exactly this UTF-8 text.
std::string EbnfLiteral(std::string_view text);

// An EBNF expression for the texts that `regex` matches whole. Where ECMAScript and Python differ,
// as on \w and \W beyond ASCII, it matches only what both do.
absl::StatusOr<std::string> RegexToEbnf(std::string_view regex);

// From this maximum length on, a pattern that ends in * or + keeps its open end: it may stop at any
// character there, so the caller can count them, which is far cheaper to compile.
inline constexpr int64_t kCountedLength = 64;

// An EBNF expression for the inside of a JSON string whose value has JSON Schema's `pattern` and
// `length` characters. A repeated class leaves out the characters that JSON would escape.
absl::StatusOr<std::string> JsonPatternToEbnf(std::string_view pattern, Count length);

// The same for a string without escapes, which ends at a `<`: no class of characters matches one.
absl::StatusOr<std::string> BarePatternToEbnf(std::string_view pattern, Count length);

}  // namespace tandem
