#pragma once

#include <array>
#include <cstddef>
#include <functional>

namespace tandem::emulator {

// Runs `body` as each thread of each block. Blocks, warps and lanes take turns in a seeded order
// (TANDEM_EMULATOR_SEED), and a warp runs as far as it can, so that a missing barrier shows.
void RunGrid(std::array<int, 3> blocks, int threads, size_t shared_bytes,
             const std::function<void()>& body);

}  // namespace tandem::emulator
