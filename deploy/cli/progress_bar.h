#pragma once

#include <cstdint>
#include <string>

#include "absl/time/time.h"

namespace tandem {

// Such as "269.1 MB".
std::string FormatBytes(double bytes);

// Such as "[#####               ]", for a fraction from 0 to 1.
std::string FormatBar(double fraction);

// Puts `text` in place of the last line of the terminal on standard error.
void RedrawLine(const std::string& text);

// Shows a download on standard error: as a bar on a terminal, else as one line when it starts.
class ProgressBar {
 public:
  ProgressBar(std::string name, int64_t done, int64_t total);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  void Update(int64_t done);

 private:
  void Draw();

  const std::string name_;
  const int64_t done_at_start_;
  const int64_t total_;
  const bool terminal_;
  const absl::Time start_;
  int64_t done_;
  absl::Time drawn_;
};

}  // namespace tandem
