#pragma once

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/tensor.h"

namespace tandem::cpu {

// Hands out zeroed memory on huge pages, which a decode step needs to stream weights at full speed.
// Blocks lie side by side in shared regions, so small ones do not each round up to a huge page.
// Memory is resident only once touched, and a region is unmapped with its last block.
class Arena {
 public:
  absl::StatusOr<std::unique_ptr<Buffer>> Allocate(size_t bytes);

 private:
  std::shared_ptr<std::byte> region_;
  size_t size_ = 0;
  size_t used_ = 0;
};

}  // namespace tandem::cpu
