#pragma once

#include <chrono>
#include <memory>

#include "kernels/transport.h"
#include "worker/ranks/peers.h"
#include "worker/ranks/watchdog.h"

namespace tandem {

// The transport of CPU ranks that share no memory. `peers` has a connection to every other rank,
// and one that keeps a collective waiting for `patience` ends the group. `watchdog` must outlive
// the result.
std::shared_ptr<Transport> NewSocketTransport(int rank, std::unique_ptr<Peers> peers,
                                              Watchdog& watchdog,
                                              std::chrono::milliseconds patience);

}  // namespace tandem
