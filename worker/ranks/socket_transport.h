#pragma once

#include <chrono>
#include <memory>

#include "kernels/transport.h"
#include "worker/ranks/peers.h"
#include "worker/ranks/watchdog.h"

namespace tandem {

// The transport of CPU ranks that share no memory. `peers` has a connection to every other member,
// by its number in the group, and one that keeps a call waiting for `patience` ends the group.
// `watchdog` must outlive the result.
std::shared_ptr<Transport> NewSocketTransport(Members members, std::unique_ptr<Peers> peers,
                                              Watchdog& watchdog,
                                              std::chrono::milliseconds patience);

}  // namespace tandem
