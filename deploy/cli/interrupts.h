#pragma once

#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace tandem {

// Whether `status` came from Interrupts::Check, and so needs no message.
bool IsInterruption(const absl::Status& status);

// Turns Ctrl-C, SIGTERM and SIGHUP into events, and a closed pipe into a write error, for the rest
// of the process's life. Create it before any thread, since threads inherit the signal mask.
class Interrupts {
 public:
  Interrupts();
  Interrupts(const Interrupts&) = delete;
  Interrupts& operator=(const Interrupts&) = delete;
  ~Interrupts();

  // The signal that arrived since the last Clear, or 0.
  int Pending();
  // Fails while a signal is pending.
  absl::Status Check();
  void Clear() { pending_ = 0; }

  // Sleeps until one of `descriptors` can be read, which returns true, or a signal or `timeout`.
  bool Wait(const std::vector<int>& descriptors, absl::Duration timeout);

 private:
  int descriptor_;
  int pending_ = 0;
};

}  // namespace tandem
