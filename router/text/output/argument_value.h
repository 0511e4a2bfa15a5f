#pragma once

#include <string>
#include <string_view>

#include "proto/runtime/files.h"
#include "router/text/json_nesting.h"

namespace tandem {

// A set of JSON types.
using Kinds = unsigned;
inline constexpr Kinds kStringKind = 1;
inline constexpr Kinds kAnyKind = 127;

// What `schema` allows for the property `key`; any kind if it does not say. It may be malformed.
Kinds KindsOfProperty(const Json& schema, const std::string& key);

// Appends `text` as the inside of a JSON string.
void AppendEscaped(std::string_view text, std::string& json);

// Converts one argument of a tool call to JSON. Models write a string without quotes, and any other
// value as JSON. Text that parses as one of the allowed kinds is taken as that kind, and all else
// is a string. A value is passed on as it comes if its first byte shows it to be a string.
class ArgumentValue {
 public:
  ArgumentValue() = default;
  ArgumentValue(Kinds kinds, bool python_literals)
      : kinds_(kinds), python_literals_(python_literals) {}

  void Add(char c, std::string& json);
  // Returns whether what was appended is valid, as it is unless the value was too long to hold.
  bool End(std::string& json);

  // Whether this is inside a string of a JSON value, where no tag can end the value.
  bool in_json_string() const { return nesting_.in_string; }

 private:
  enum class State { kStart, kString, kHeld, kPassing };

  void BeginString(std::string& json);

  Kinds kinds_ = kAnyKind;
  bool python_literals_ = false;
  State state_ = State::kStart;
  bool is_json_ = false;  // The value began as JSON, and can hardly be a string.
  JsonNesting nesting_;
  std::string held_;
};

// Whether `text` is one JSON value.
bool IsJson(std::string_view text);

}  // namespace tandem
