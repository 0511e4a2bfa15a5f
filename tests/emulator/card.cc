#include "tests/emulator/card.h"

#include <cuda_runtime_api.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string>
#include <string_view>

#include "tests/emulator/machine.h"

namespace tandem::emulator {
namespace {

constexpr size_t kGib = size_t{1} << 30;

// The first is the default. It is as wide as an H100 and has its sums, but no fast kernels, the
// least shared memory of any card that Tandem runs on, and a memory that tests can fill.
constexpr std::array kCards = {
    Card{"strict", 120, 132, 99 << 10, kGib},    Card{"narrow", 120, 1, 163 << 10, kGib},
    Card{"t4", 75, 40, 64 << 10, 15 * kGib},     Card{"l4", 89, 58, 99 << 10, 22 * kGib},
    Card{"h100", 90, 132, 227 << 10, 79 * kGib},
};

}  // namespace

const Card& ChosenCard() {
  const char* name = std::getenv("TANDEM_EMULATOR_CARD");
  if (name == nullptr) return kCards[0];
  const auto* found = std::ranges::find(kCards, std::string_view(name), &Card::name);
  if (found == kCards.end()) Fault("TANDEM_EMULATOR_CARD names no card of card.cc");
  return *found;
}

int DriverVersion() {
  const char* version = std::getenv("TANDEM_EMULATOR_DRIVER");
  return version != nullptr ? std::stoi(version) : CUDART_VERSION;
}

bool FaultIsDue() {
  static const char* const file = std::getenv("TANDEM_EMULATOR_FAULT_FILE");
  return file != nullptr && access(file, F_OK) == 0;
}

}  // namespace tandem::emulator
