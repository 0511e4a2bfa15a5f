#pragma once

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/tensor.h"

namespace tandem::cpu {

// Hands out zeroed memory on huge pages, which a decode step needs to stream weights at full speed.
// Blocks lie side by side in shared regions, so small ones do not each round up to a huge page.
// Memory is resident only once touched, and a huge page is given back with the last block on it.
// One thread at a time, also in destroying blocks.
class Arena {
 public:
  absl::StatusOr<std::unique_ptr<Buffer>> Allocate(size_t bytes);

 private:
  struct Region;
  class Block;

  std::shared_ptr<Region> region_;
};

}  // namespace tandem::cpu
