#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "absl/time/time.h"
#include "proto/runtime/mutex.h"

namespace tandem {

// Such as "269.1 MB".
std::string FormatBytes(double bytes);

// Such as "[#####               ]", for a fraction from 0 to 1.
std::string FormatBar(double fraction);

// Puts `text` in place of the last line of the terminal on standard error.
void RedrawLine(const std::string& text);

// Shows downloads on standard error: as one bar for all on a terminal, else as a line when each
// starts. Thread-safe.
class ProgressBar {
 public:
  // `sizes` has the bytes of each file, by its name.
  explicit ProgressBar(std::map<std::string, int64_t> sizes);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  // `done` is how many bytes of the file there are by now.
  void Start(const std::string& name, int64_t done);
  void Update(const std::string& name, int64_t done);

 private:
  void Draw() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::map<std::string, int64_t> sizes_;
  const bool terminal_;
  const absl::Time start_;
  Mutex mutex_;
  std::map<std::string, int64_t> done_ ABSL_GUARDED_BY(mutex_);
  int64_t resumed_bytes_ ABSL_GUARDED_BY(mutex_) = 0;  // They do not count towards the rate.
  absl::Time drawn_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tandem
