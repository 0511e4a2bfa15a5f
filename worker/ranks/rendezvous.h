#pragma once

// How ranks find each other, and make sure that they belong together.

#include <map>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "worker/ranks/link.h"

namespace tandem {

// What must be equal on all ranks, such as {"--dtype", "float32"}. Neither has a tab or a newline.
using Terms = std::map<std::string, std::string>;

// Opens `link` by asking for the place of `rank`.
void SendHello(Link& link, int rank, const Terms& terms);

// Accepts connections until ranks [first, size) have said hello with equal `terms`, and returns
// links indexed by rank. Others are told why not, strangers are dropped, and a rank that leaves
// frees its place. `keep_waiting` is given the first missing rank several times a second.
absl::StatusOr<std::vector<Link>> AdmitRanks(const Socket& door, int first, int size,
                                             const Terms& terms,
                                             absl::FunctionRef<absl::Status(int)> keep_waiting,
                                             const TlsIdentity* tls = nullptr);

// The first rank's side of forming a group: returns a link to each of the others.
absl::StatusOr<std::vector<Link>> AwaitFollowers(const Socket& door, int size, const Terms& terms,
                                                 const TlsIdentity* tls = nullptr);
// The other side: returns once the group is complete. The first rank need not have started yet.
absl::StatusOr<Link> JoinLeader(const Endpoint& leader, int rank, const Terms& terms,
                                const TlsIdentity* tls = nullptr);

}  // namespace tandem
