#pragma once

#include <algorithm>
#include <vector>

#include "tests/emulator/machine.h"

namespace tandem {

// The shapes of the kernels that the emulator runs while this lives.
class KernelLog {
 public:
  KernelLog() {
    emulator::ObserveKernels([this](const emulator::KernelRun& run) { runs_.push_back(run); });
  }
  KernelLog(const KernelLog&) = delete;
  KernelLog& operator=(const KernelLog&) = delete;
  ~KernelLog() { emulator::ObserveKernels(nullptr); }

  const std::vector<emulator::KernelRun>& runs() const { return runs_; }

  // No other kernel has a ring of 64 KiB.
  int WideProducts() const {
    return std::ranges::count(runs_, size_t{64} << 10, &emulator::KernelRun::shared_bytes);
  }

 private:
  std::vector<emulator::KernelRun> runs_;
};

}  // namespace tandem
