#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace tandem {

// The bytes [begin, end) of a text.
struct TextSpan {
  size_t begin = 0;
  size_t end = 0;

  bool operator==(const TextSpan&) const = default;
};

// A prompt that remembers which of its bytes came from the request and not from the template.
// No special token is recognised where it would overlap one of those.
struct MarkedText {
  std::string text;
  std::vector<TextSpan> literal_spans;  // Ascending and disjoint.
  std::vector<size_t> breaks;           // Ascending. The parts between them are tokenized apart.
};

}  // namespace tandem
