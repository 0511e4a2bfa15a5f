#include "deploy/cli/load_progress.h"

#include <unistd.h>

#include <iostream>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "deploy/cli/progress_bar.h"
#include "proto/runtime/logging.h"

namespace tandem {
namespace {

constexpr absl::Duration kLoadLogInterval = absl::Seconds(10);

}  // namespace

LoadProgress::LoadProgress(std::string model, bool in_logs)
    : model_(std::move(model)),
      in_logs_(in_logs),
      terminal_(isatty(STDERR_FILENO) == 1 && !LogsAsJson()),
      start_(absl::Now()),
      logged_(start_) {}

LoadProgress::~LoadProgress() {
  if (terminal_) std::cerr << kEraseLine;
}

void LoadProgress::Update(int percent) {
  const absl::Time now = absl::Now();
  const int64_t seconds = absl::ToInt64Seconds(now - start_);
  if (terminal_) {
    RedrawLine(absl::StrFormat("%s %s %3d%% %3d s  %s", percent < 100 ? "Loading " : "Starting",
                               FormatBar(percent / 100.0), percent, seconds, model_));
    return;
  }
  const bool has_begun = logged_percent_ == 0 && percent > 0;
  if (!in_logs_ || (!has_begun && now - logged_ < kLoadLogInterval)) return;
  logged_ = now;
  logged_percent_ = percent;
  PrintNote(absl::StrCat("Loading ", model_, ": ", percent, "% after ", seconds, " s"));
}

}  // namespace tandem
