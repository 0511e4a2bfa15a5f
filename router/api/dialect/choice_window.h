#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <set>

namespace tandem {

// Decides when each choice of a request starts: in order, a window of them at a time. The window
// shrinks when the router has no room for one, and grows back as choices finish.
class ChoiceWindow {
 public:
  ChoiceWindow(int choices, size_t window)
      : choices_(choices), max_window_(static_cast<double>(window)), window_(max_window_) {}

  // A choice to start now, if the window has room.
  std::optional<int> Next() {
    if (running_ + 1 > window_ || (put_back_.empty() && next_ == choices_)) return std::nullopt;
    started_alone_ = running_ == 0;
    ++running_;
    if (put_back_.empty()) return next_++;
    return put_back_.extract(put_back_.begin()).value();
  }

  void Finish() {
    constexpr double kGrowth = 0.125;  // So that few choices are started only to be refused.
    --running_;
    window_ = std::min(window_ + kGrowth, max_window_);
  }

  // For a choice that found no room. Returns false if none of the others was in its way, so that
  // waiting for them would not help.
  bool PutBack(int choice) {
    if (started_alone_) return false;
    --running_;
    window_ = std::max(running_, 1);
    put_back_.insert(choice);
    return true;
  }

  bool done() const { return running_ == 0 && put_back_.empty() && next_ == choices_; }

 private:
  const int choices_;
  const double max_window_;
  double window_;
  int next_ = 0;
  int running_ = 0;
  bool started_alone_ = false;  // No other choice was running when the latest one started.
  std::set<int> put_back_;
};

}  // namespace tandem
