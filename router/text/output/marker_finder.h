#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace tandem {

// Takes fixed markers out of a text that arrives byte by byte. An empty marker is never found.
class MarkerFinder {
 public:
  explicit MarkerFinder(std::vector<std::string_view> markers) : markers_(std::move(markers)) {}

  // Appends to `text` what is now known to be part of no marker. Returns whether `c` ends one.
  bool Add(char c, std::string& text) {
    const auto may_follow = [this](std::string_view marker) { return marker.starts_with(held_); };
    for (held_ += c; !held_.empty() && std::ranges::none_of(markers_, may_follow);) {
      text += held_.front();
      held_.erase(0, 1);
    }
    if (held_.empty() || std::ranges::count(markers_, held_) == 0) return false;
    held_.clear();
    return true;
  }

  // What was held back as the start of a marker.
  std::string Finish() { return std::exchange(held_, {}); }

 private:
  std::vector<std::string_view> markers_;
  std::string held_;
};

}  // namespace tandem
