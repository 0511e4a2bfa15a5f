#pragma once

// What this process may use of the machine, within its container's limits.

#include <cstddef>
#include <filesystem>
#include <string>

namespace tandem::cpu {

// The least that is left of the machine's memory, of the limit of each control group that holds
// this process, and of its address space. `root` is where proc/ and sys/ are found.
size_t AvailableMemory(const std::filesystem::path& root = "/");

// Names the memory that this process draws on: that of the nearest control group with a limit, or
// else the machine's. Processes that share it get the same name, whatever their namespaces.
std::string MemoryPool(const std::filesystem::path& root = "/");

// What `ulimit -v` and `ulimit -d` leave, or SIZE_MAX. They count memory that is reserved and never
// touched, such as most of a thread's stack.
size_t AvailableAddressSpace(const std::filesystem::path& root = "/");

// Physical cores in the affinity mask, capped by the CPU quota. A core's second hardware thread
// adds no arithmetic units and no bandwidth.
int AvailableCores(const std::filesystem::path& root = "/");

}  // namespace tandem::cpu
