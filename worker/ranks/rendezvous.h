#pragma once

// How ranks connect to each other, and make sure that they belong together. The rank that dials
// sends a hello with its number and its terms. The rank that listens answers with a refusal at
// once, or with a welcome when all the ranks that it expects are there.

#include <boost/asio/ip/tcp.hpp>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "proto/runtime/host_port.h"
#include "worker/ranks/peers.h"
#include "worker/ranks/terms.h"

namespace tandem {

// Who this rank is, on either side of a connection.
struct RankIdentity {
  int rank = 0;
  Terms terms;
  const TlsIdentity* tls = nullptr;  // Null means no TLS.
};

// Called several times a second with the rank that is awaited. An error ends the wait.
using KeepWaiting = absl::FunctionRef<absl::Status(int awaited_rank)>;

HostPort ToHostPort(const boost::asio::ip::tcp::endpoint& endpoint);

// Opens a port on the loop of `peers`. Port 0 picks a free one.
absl::StatusOr<boost::asio::ip::tcp::acceptor> ListenForRanks(Peers& peers, const HostPort& at);

// Waits until every rank after this one has connected with equal terms, adds them to `peers` and
// sends them `welcome`. Meanwhile a rank that differs is told why, a connection that is not from a
// rank is dropped, and a rank that leaves frees its place.
absl::Status AcceptRanks(Peers& peers, boost::asio::ip::tcp::acceptor acceptor,
                         const RankIdentity& self, const v1::RankMessage::Welcome& welcome,
                         KeepWaiting keep_waiting);

// Connects to `rank`, which listens at `address`, waits for its welcome and adds it to `peers`.
// Unavailable means that another attempt may succeed.
absl::StatusOr<v1::RankMessage::Welcome> DialRank(Peers& peers, int rank, const HostPort& address,
                                                  const RankIdentity& self,
                                                  KeepWaiting keep_waiting);

}  // namespace tandem
