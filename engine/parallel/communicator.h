#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "engine/checkpoint/weight_loader.h"
#include "kernels/backend.h"

namespace tandem {

// A group has `stages` runs of `stage_size` ranks. The first run, which has the leader, holds the
// last layers, so that logits arise where they are drawn from.
constexpr int StageOfRank(int group_rank, int stage_size, int stages) {
  return stages - 1 - group_rank / stage_size;
}

// One of the ranks that hold a model's shards. Ranks only copy values between them, and never add
// them, so the shape of a group cannot change a bit. This base class is a group of one.
//
// All calls concern the ranks of this one's pipeline stage, unless they say otherwise.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const { return 0; }
  virtual int size() const { return 1; }
  virtual int stage() const { return 0; }  // Stage 0 holds the first layers.
  virtual int stages() const { return 1; }

  // Between passes: to the same rank of the next stage, and from that of the stage before.
  virtual absl::Status SendOn(Tensor /*values*/) { return absl::OkStatus(); }
  virtual absl::Status Receive(Tensor /*values*/) { return absl::OkStatus(); }

  // Fills `whole` on every rank. `own` is this rank's Cover of its columns.
  virtual absl::Status Join(Backend& /*backend*/, Tensor /*own*/, Tensor /*whole*/) {
    return absl::OkStatus();
  }

  // The memory of `whole` starts with this rank's Cover of its columns, as a tensor of its own.
  // Fills all of `whole` on the first rank.
  virtual absl::Status JoinOnLeader(Backend& /*backend*/, Tensor /*whole*/) {
    return absl::OkStatus();
  }

  // Each of `values` is +0 on all ranks but one. Gives every rank that one's.
  virtual absl::Status Merge(Backend& /*backend*/, Tensor /*values*/) { return absl::OkStatus(); }

  // Replaces `values`, which is one row, with the first rank's, bit for bit.
  virtual absl::Status CopyFromLeader(Backend& /*backend*/, Tensor /*values*/) {
    return absl::OkStatus();
  }

  // The next three concern the ranks of all stages. They are for agreeing between passes.

  // Every rank's `value`, in the group's order.
  virtual absl::StatusOr<std::vector<uint64_t>> Exchange(uint64_t value) {
    return std::vector{value};
  }
  virtual absl::StatusOr<std::vector<std::string>> ExchangeText(const std::string& text) {
    return std::vector{text};
  }
  // Succeeds on all ranks if `own` does on all, and otherwise gives all the first rank's failure.
  virtual absl::Status Agree(const absl::Status& own) { return own; }

  // This rank's share of `count` things. If `replicate`, fewer things than ranks are each given to
  // several.
  absl::StatusOr<Slice> Share(std::string_view name, int count, bool replicate = false) const {
    if (count % size() == 0) return Slice{count, count / size() * rank(), count / size()};
    if (replicate && size() % count == 0) return Slice{count, rank() / (size() / count), 1};
    return absl::InvalidArgumentError(
        absl::StrCat(name, " is ", count, ", which cannot be split over ", size(), " ranks"));
  }

  // This rank's share of `count` things, which need not divide: the last shares then overlap.
  Slice Cover(int count) const {
    const int each = (count + size() - 1) / size();
    return {count, CoverStart(rank(), each, count), each};
  }
};

}  // namespace tandem
