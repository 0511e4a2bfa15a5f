#pragma once

#include <optional>

#include "router/text/template/value.h"

// Python's ways of turning values into text. Bytes that came from the request stay marked.
namespace tandem::jinja {

// str(value).
void AppendStr(const Value& value, Text& out);
Value Str(const Value& value);

// repr(value).
Value Repr(const Value& value);

struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<Text> indent;
  Text item_separator;
  Text key_separator;
};

// json.dumps(value).
Text ToJson(const Value& value, const JsonStyle& style);

}  // namespace tandem::jinja
