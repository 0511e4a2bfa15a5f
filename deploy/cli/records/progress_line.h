#pragma once

#include <cstddef>

#include "absl/time/time.h"
#include "proto/runtime/files.h"

namespace tandem {

// Counts finished requests on standard error: in place on a terminal, and else in a line now and
// then.
class ProgressLine {
 public:
  ProgressLine(size_t done, size_t total);
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine() { Erase(); }

  // `reply` is the body that the server gave.
  void Count(const Json& reply);
  // Shows the count, if that is due.
  void Tick();
  // Makes room for other output.
  void Erase();

 private:
  const size_t done_at_start_;
  const size_t total_;
  const bool terminal_;
  const absl::Time start_;
  size_t done_;
  double tokens_ = 0;
  absl::Time shown_at_;
  bool on_screen_ = false;
};

}  // namespace tandem
