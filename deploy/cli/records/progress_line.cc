#include "deploy/cli/records/progress_line.h"

#include <unistd.h>

#include <iostream>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "deploy/cli/records/json_lines.h"
#include "proto/runtime/logging.h"

namespace tandem {

ProgressLine::ProgressLine(size_t done, size_t total)
    : done_at_start_(done),
      total_(total),
      terminal_(isatty(STDERR_FILENO) == 1),
      start_(absl::Now()),
      done_(done),
      shown_at_(start_) {}

void ProgressLine::Count(const Json& reply) {
  ++done_;
  const Json& tokens = MemberOf(MemberOf(reply, "usage"), "completion_tokens");
  if (tokens.is_number()) tokens_ += tokens.get<double>();
}

void ProgressLine::Tick() {
  const absl::Time now = absl::Now();
  if (now - shown_at_ < (terminal_ ? absl::Milliseconds(200) : absl::Seconds(10))) return;
  shown_at_ = now;
  std::string line = absl::StrFormat("%d of %d requests", done_, total_);
  if (done_ > done_at_start_) {
    const absl::Duration left = (now - start_) * (total_ - done_) / (done_ - done_at_start_);
    absl::StrAppendFormat(&line, ", %.0f tokens/s, %s left",
                          tokens_ / absl::ToDoubleSeconds(now - start_),
                          absl::FormatDuration(absl::Ceil(left, absl::Seconds(1))));
  }
  Erase();
  std::cerr << (terminal_ ? line : line + "\n");
  on_screen_ = terminal_;
}

void ProgressLine::Erase() {
  if (std::exchange(on_screen_, false)) std::cerr << kEraseLine;
}

}  // namespace tandem
