#pragma once

#include <string>

#include "absl/time/time.h"

namespace tandem {

// Shows on standard error how far a model has loaded. On a terminal that is one line, which is
// redrawn and in the end erased.
class LoadProgress {
 public:
  // With `in_logs`, a file or a pipe gets a line now and then.
  LoadProgress(std::string model, bool in_logs);
  LoadProgress(const LoadProgress&) = delete;
  LoadProgress& operator=(const LoadProgress&) = delete;
  ~LoadProgress();

  // `percent` is of the weights. Call it also while that does not change, to show the time.
  void Update(int percent);

 private:
  const std::string model_;
  const bool in_logs_;
  const bool terminal_;
  const absl::Time start_;
  absl::Time logged_;
  int logged_percent_ = 0;
};

}  // namespace tandem
