#pragma once

// What this process may use of the machine, within its container's limits.

#include <cstddef>
#include <filesystem>

namespace tandem::cpu {

// `root` is where proc/ and sys/ are found.
size_t AvailableMemory(const std::filesystem::path& root = "/");

// Physical cores in the affinity mask, capped by the CPU quota. A core's second hardware thread
// adds no arithmetic units and no bandwidth.
int AvailableCores(const std::filesystem::path& root = "/");

}  // namespace tandem::cpu
