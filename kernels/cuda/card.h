#pragma once

#include <cstddef>
#include <string>

#include "absl/status/statusor.h"

namespace tandem::cuda {

inline constexpr int kHopperArchitecture = 90;

struct Card {
  int index = 0;
  std::string name;
  int architecture = 0;  // 90 for sm_90.
  int multiprocessors = 0;
  int max_shared_bytes = 0;
  size_t memory = 0;
  int driver = 0;  // The newest CUDA that it runs: 13000 for 13.0.

  // Finds visible GPU `wanted`, counting round if there are fewer, or says why none can be used.
  static absl::StatusOr<Card> Find(int wanted);
  size_t FreeMemory() const;
};

}  // namespace tandem::cuda
