#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>

namespace tandem::emulator {

enum class GridRun {
  kWhole,
  kUpToTheWait,  // Each thread stops for good at AwaitEarlierKernels.
};

// Runs `body` as each thread of each block. Blocks, warps and lanes take turns in a seeded order
// (TANDEM_EMULATOR_SEED), and a warp runs as far as it can, so that a missing barrier shows.
//
// Returns a hash of all that threads had started to copy when they first came to
// AwaitEarlierKernels. If a kernel reads only weights before that, it is the same whether or not
// the kernel before has run.
uint64_t RunGrid(std::array<int, 3> blocks, int threads, size_t shared_bytes,
                 const std::function<void()>& body, GridRun run = GridRun::kWhole);

}  // namespace tandem::emulator
