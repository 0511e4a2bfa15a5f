#pragma once

#include <algorithm>

#include "router/text/template/builtins.h"
#include "router/text/template/format.h"

// Make filters and tests out of methods and plain functions.
namespace tandem::jinja {

// A string as a template argument.
template <size_t N>
struct Word {
  constexpr Word(const char (&text)[N]) {  // NOLINT(google-explicit-constructor)
    std::copy_n(text, N, bytes);
  }
  char bytes[N] = {};
};

// Applies the string method `kName` to str(operand).
template <Word kName>
Value ByMethod(const Value& operand, const Arguments& arguments) {
  return FindMethod(Str(operand), Value::Plain(kName.bytes))->function()(arguments);
}

template <auto kFunction>
auto Unary(const Value& operand, const Arguments& arguments) {
  arguments.ExpectNone();
  return kFunction(operand);
}

}  // namespace tandem::jinja
