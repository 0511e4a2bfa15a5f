#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tandem {

// Ends a stream of text before its first stop string: the one that is complete first, and of
// several that end together the longest. How the text is cut changes nothing. Time is linear in
// the text for each stop.
class StopMatcher {
 public:
  // An empty stop never matches.
  explicit StopMatcher(std::vector<std::string> stops);

  // Returns the whole characters that can no longer be part of a stop string. Text from the match
  // onwards is dropped.
  std::string Add(std::string_view text);

  // Returns what was held back when the text ends without a match.
  std::string Finish();

  const std::optional<std::string>& matched() const { return matched_; }

 private:
  // A Knuth-Morris-Pratt automaton.
  struct Stop {
    std::string text;
    std::vector<size_t> border;  // [n]: the longest proper prefix of text[0, n) that also ends it.
    size_t progress = 0;         // The longest prefix of `text` that ends the stream.

    size_t Advance(size_t from, char byte) const;
  };

  // Releases all but the last `keep` bytes and any character that they or the end would cut.
  std::string Release(size_t keep);

  std::vector<Stop> stops_;
  std::string buffer_;
  size_t released_ = 0;  // Bytes at the front of buffer_.
  std::optional<std::string> matched_;
};

}  // namespace tandem
