#pragma once

#include <array>

#include "tests/emulator/machine.h"

namespace tandem::emulator {

inline constexpr int kLanes = 32;

// Fills in each lane's result, as the PTX manual defines the operation.
void Perform(Meeting meeting, const std::array<Operands*, kLanes>& lanes);

}  // namespace tandem::emulator
