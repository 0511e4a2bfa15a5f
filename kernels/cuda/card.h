#pragma once

#include <cstddef>
#include <string>

#include "absl/status/statusor.h"

namespace tandem::cuda {

struct Card {
  int index = 0;
  std::string name;
  int architecture = 0;  // 90 for sm_90.
  int multiprocessors = 0;
  int max_shared_bytes = 0;
  size_t memory = 0;

  // Finds visible GPU `wanted`, counting round if there are fewer, or says why none can be used.
  static absl::StatusOr<Card> Find(int wanted);
  size_t FreeMemory() const;
};

}  // namespace tandem::cuda
