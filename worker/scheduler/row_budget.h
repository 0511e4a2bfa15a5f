#pragma once

#include <algorithm>
#include <climits>

namespace tandem {

// How many rows a pass may have if it is to take at most six times as long as one with a single
// row. That bounds what one API key's batch costs another key's stream, and the part of a pass that
// does not grow with its rows is then still only a sixth of it.
class RowBudget {
 public:
  int rows() const { return static_cast<int>(std::clamp<double>(rows_, kFewestRows, INT_MAX)); }

  void Observe(int rows, double seconds) {
    if (!(seconds > 0)) return;
    if (shortest_seconds_ == 0 || seconds < shortest_seconds_) {
      shortest_seconds_ = seconds;
    } else if (rows == 1) {
      shortest_seconds_ += (seconds - shortest_seconds_) / 5;
    }
    // Time grows more slowly than rows, so this falls short of the truth from either side.
    const double fitting = rows * kLongestPass * shortest_seconds_ / seconds;
    rows_ = fitting < rows ? fitting : std::max(rows_, fitting);
  }

 private:
  static constexpr double kLongestPass = 6;
  static constexpr int kFewestRows = 16;

  double shortest_seconds_ = 0;  // 0 until a pass has been seen.
  double rows_ = INT_MAX;
};

}  // namespace tandem
