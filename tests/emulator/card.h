#pragma once

#include <cstddef>

namespace tandem::emulator {

struct Card {
  const char* name;
  int architecture;  // 90 for sm_90.
  int multiprocessors;
  int max_shared_bytes;  // For one block.
  size_t memory;
};

// The one that TANDEM_EMULATOR_CARD names.
const Card& ChosenCard();

// The latest CUDA that the driver runs, as 13000 for 13.0. TANDEM_EMULATOR_DRIVER sets it, and 0
// means that there is no driver.
int DriverVersion();

// Whether the file that TANDEM_EMULATOR_FAULT_FILE names exists. The next kernel then faults.
bool FaultIsDue();

}  // namespace tandem::emulator
