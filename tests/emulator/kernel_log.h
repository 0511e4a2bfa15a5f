#pragma once

#include <algorithm>
#include <vector>

#include "tests/emulator/machine.h"

namespace tandem {

// That process logits, which follow a step's graph.
inline constexpr int kLogitKernels = 3;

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

  // Of bfloat16 weights. Unless heads are 128 wide, no other kernel has a ring of 96 KiB.
  int WideProducts() const {
    return std::ranges::count(runs_, size_t{96} << 10, &emulator::KernelRun::shared_bytes);
  }

 private:
  std::vector<emulator::KernelRun> runs_;
};

}  // namespace tandem
