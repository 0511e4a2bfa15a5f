#pragma once

#include <chrono>
#include <memory>

#include "kernels/transport.h"
#include "worker/ranks/peers.h"
#include "worker/ranks/shared_memory.h"
#include "worker/ranks/watchdog.h"

namespace tandem {

size_t MemoryTransportBytes(int ranks);

// The transport of CPU ranks that have all mapped `memory`. A rank that keeps a collective waiting
// for `patience` ends the group. `watchdog` must outlive the result.
std::shared_ptr<Transport> NewMemoryTransport(Members members, std::unique_ptr<SharedMemory> memory,
                                              Watchdog& watchdog,
                                              std::chrono::milliseconds patience);

}  // namespace tandem
