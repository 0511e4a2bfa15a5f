#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "engine/checkpoint/weight_loader.h"
#include "kernels/backend.h"

namespace tandem {

// One of the ranks that hold a model's shards. This base class is a group of one.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const { return 0; }
  virtual int size() const { return 1; }

  // Adds every rank's `partial` to `sum`, in rank order, with the same result on each.
  virtual absl::Status AddPartials(Backend& backend, Tensor partial, Tensor sum) {
    backend.Add(partial, sum);
    return absl::OkStatus();
  }

  // Every rank's `value`, in rank order. For agreeing at start, not for use in a pass.
  virtual absl::StatusOr<std::vector<uint64_t>> Exchange(uint64_t value) {
    return std::vector{value};
  }

  // This rank's share of `count` things. If `replicate`, fewer things than ranks are each given to
  // several.
  absl::StatusOr<Slice> Share(std::string_view name, int count, bool replicate = false) const {
    if (count % size() == 0) return Slice{count, count / size() * rank(), count / size()};
    if (replicate && size() % count == 0) return Slice{count, rank() / (size() / count), 1};
    return absl::InvalidArgumentError(
        absl::StrCat(name, " is ", count, ", which cannot be split over ", size(), " ranks"));
  }
};

}  // namespace tandem
