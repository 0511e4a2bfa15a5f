#include "worker/rank_options.h"

#include <optional>

#include "absl/strings/str_cat.h"
#include "proto/runtime/host_port.h"

namespace tandem {

absl::Status RankOptions::Check() const {
  const char* flags =
      stages > 1 ? "--tensor-parallel times --pipeline-parallel" : "--tensor-parallel";
  if (size() > kMaxRanks) {
    return absl::InvalidArgumentError(
        absl::StrCat(flags, " is ", size(), "; a group has at most ", kMaxRanks, " ranks"));
  }
  if (rank >= size()) {
    return absl::InvalidArgumentError(
        absl::StrCat("--rank is ", rank, "; it must be less than ", flags, ", which is ", size()));
  }
  if (rank == 0 && port < 0) return absl::InvalidArgumentError("--port is required");
  if (size() == 1) return absl::OkStatus();
  const std::optional<HostPort> address = HostPort::Parse(leader);
  // Only the leader can make use of port 0, which picks a free one.
  if (address && (rank == 0 || address->port > 0)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "--leader is '", leader, "'; it must be the HOST:PORT where rank 0 waits for the others"));
}

}  // namespace tandem
