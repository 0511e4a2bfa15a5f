#pragma once

#include <string>
#include <string_view>

namespace tandem {

// Follows the strings and braces of a JSON text.
struct JsonNesting {
  int depth = 0;
  bool in_string = false;
  bool escaped = false;

  void Add(char c) {
    if (in_string) {
      in_string = escaped || c != '"';
      escaped = !escaped && c == '\\';
    } else if (c == '"') {
      in_string = true;
    } else {
      depth += (c == '{') - (c == '}');
    }
  }
};

// Puts a space after each comma and colon of `compact` JSON, as Python does. Models know that form
// best.
inline std::string WithPythonSpacing(std::string_view compact) {
  std::string spaced;
  JsonNesting nesting;
  for (const char c : compact) {
    nesting.Add(c);
    spaced += c;
    if (!nesting.in_string && (c == ',' || c == ':')) spaced += ' ';
  }
  return spaced;
}

}  // namespace tandem
