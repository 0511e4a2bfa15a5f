#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tandem {

// A request's stop strings, each as a Knuth-Morris-Pratt automaton. It never changes, so all the
// choices of a request share one.
class StopTable {
 public:
  // An empty stop never matches.
  explicit StopTable(std::vector<std::string> stops);

  size_t bytes() const;

 private:
  friend class StopMatcher;

  struct Stop {
    std::string text;
    // [n]: the length of the longest proper prefix of text[0, n) that also ends it.
    std::vector<uint32_t> border;

    // If the output ended with the first `matched` bytes of `text`, returns how many it ends with
    // once `byte` is added.
    uint32_t Advance(uint32_t matched, char byte) const;
  };

  std::vector<Stop> stops_;  // The longest first.
};

// Ends a growing text at its first stop string: the one that is complete first, and of several
// that end together the longest. How the text is cut changes nothing. Time is linear in the text
// for each stop.
class StopMatcher {
 public:
  // Without a table, nothing matches. With `keep_stop`, the text ends after the stop string rather
  // than before it.
  explicit StopMatcher(std::shared_ptr<const StopTable> table = nullptr, bool keep_stop = false);

  // While disabled, a stop string that becomes complete is ordinary text.
  void set_enabled(bool enabled) { enabled_ = enabled; }

  // Returns the whole characters that are sure to be in the text. What follows its end is dropped.
  std::string Add(std::string_view text);

  // Returns what was held back when the text ends without a match.
  std::string Finish();

  const std::optional<std::string>& matched() const { return matched_; }

 private:
  // Releases all but the last `keep` bytes and any character that they or the end would cut.
  std::string Release(size_t keep);

  std::shared_ptr<const StopTable> table_;
  bool keep_stop_;
  bool enabled_ = true;
  std::vector<uint32_t> progress_;  // For each stop, its longest prefix that ends the text.
  std::string buffer_;
  size_t released_ = 0;  // How many bytes at the front of buffer_ have been returned.
  std::optional<std::string> matched_;
};

}  // namespace tandem
