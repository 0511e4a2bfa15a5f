#include "deploy/cli/progress_bar.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "proto/runtime/logging.h"

namespace tandem {
namespace {

constexpr int kCells = 20;
constexpr absl::Duration kRedrawInterval = absl::Milliseconds(100);

int TerminalColumns() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

std::string FormatBytes(double bytes) {
  if (bytes < 1000) return absl::StrFormat("%.0f B", bytes);
  for (const char* unit : {"kB", "MB", "GB"}) {
    bytes /= 1000;
    if (bytes < 1000) return absl::StrFormat("%.1f %s", bytes, unit);
  }
  return absl::StrFormat("%.1f TB", bytes / 1000);
}

std::string FormatBar(double fraction) {
  return absl::StrFormat("[%-*s]", kCells,
                         std::string(static_cast<size_t>(fraction * kCells), '#'));
}

void RedrawLine(const std::string& text) {
  // A line that wraps could not be overwritten.
  std::cerr << absl::StrCat(kEraseLine, text.substr(0, TerminalColumns() - 1));
}

ProgressBar::ProgressBar(std::string name, int64_t done, int64_t total)
    : name_(std::move(name)),
      done_at_start_(done),
      total_(total),
      terminal_(isatty(STDERR_FILENO) == 1 && !LogsAsJson()),
      start_(absl::Now()),
      done_(done) {
  if (terminal_) {
    Draw();
  } else {
    PrintNote(absl::StrFormat("%s %s (%s)", done > 0 ? "Resuming" : "Downloading", name_,
                              FormatBytes(total_)));
  }
}

ProgressBar::~ProgressBar() {
  if (!terminal_) return;
  Draw();
  std::cerr << '\n';
}

void ProgressBar::Update(int64_t done) {
  done_ = done;
  if (terminal_ && absl::Now() - drawn_ >= kRedrawInterval) Draw();
}

void ProgressBar::Draw() {
  drawn_ = absl::Now();
  const double fraction = total_ == 0 ? 1 : static_cast<double>(done_) / total_;
  const double seconds = std::max(absl::ToDoubleSeconds(drawn_ - start_), 1e-3);
  const double rate = std::max<int64_t>(done_ - done_at_start_, 0) / seconds;
  RedrawLine(absl::StrFormat("%-24.24s %s %3d%% of %8s %8s/s", name_, FormatBar(fraction),
                             static_cast<int>(fraction * 100), FormatBytes(total_),
                             FormatBytes(rate)));
}

}  // namespace tandem
