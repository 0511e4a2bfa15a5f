#pragma once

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

}  // namespace tandem
