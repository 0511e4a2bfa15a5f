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

double SumOfBytes(const std::map<std::string, int64_t>& files) {
  double sum = 0;
  for (const auto& [name, bytes] : files) sum += static_cast<double>(bytes);
  return sum;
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

ProgressBar::ProgressBar(std::map<std::string, int64_t> sizes)
    : sizes_(std::move(sizes)),
      terminal_(isatty(STDERR_FILENO) == 1 && !LogsAsJson()),
      start_(absl::Now()) {}

ProgressBar::~ProgressBar() {
  const MutexLock lock(mutex_);
  if (!terminal_ || done_.empty()) return;
  Draw();
  std::cerr << '\n';
}

void ProgressBar::Start(const std::string& name, int64_t done) {
  if (!sizes_.contains(name)) return;
  const MutexLock lock(mutex_);
  done_[name] = done;
  resumed_bytes_ += done;
  if (terminal_) return Draw();
  PrintNote(absl::StrFormat("%s %s (%s)", done > 0 ? "Resuming" : "Downloading", name,
                            FormatBytes(sizes_.at(name))));
}

void ProgressBar::Update(const std::string& name, int64_t done) {
  if (!sizes_.contains(name)) return;
  const MutexLock lock(mutex_);
  done_[name] = done;
  if (terminal_ && absl::Now() - drawn_ >= kRedrawInterval) Draw();
}

void ProgressBar::Draw() {
  drawn_ = absl::Now();
  const double total = SumOfBytes(sizes_);
  const double done = SumOfBytes(done_);
  const double fraction = total == 0 ? 1 : done / total;
  const double seconds = std::max(absl::ToDoubleSeconds(drawn_ - start_), 1e-3);
  const double rate = std::max(done - resumed_bytes_, 0.0) / seconds;
  const std::string label =
      sizes_.size() == 1 ? sizes_.begin()->first : absl::StrCat(sizes_.size(), " files");
  RedrawLine(absl::StrFormat("%-24.24s %s %3d%% of %8s %8s/s", label, FormatBar(fraction),
                             static_cast<int>(fraction * 100), FormatBytes(total),
                             FormatBytes(rate)));
}

}  // namespace tandem
