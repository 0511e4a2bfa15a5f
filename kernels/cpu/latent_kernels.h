#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/cpu/thread_pool.h"
#include "kernels/ops/latent_attention.h"

namespace tandem::cpu {

// Where a row of the pass lies in its sequence.
struct RowPlace {
  const int32_t* pages;
  int position;
};

struct LatentPass {
  Precision precision;
  ThreadPool& pool;
  std::vector<RowPlace> places;  // [rows]
  std::vector<float> scratch;    // Grown as needed.
};

void AttendToEntries(const LatentAttendArgs& args, LatentPass& pass);
void SelectEntries(Heads queries, Heads weights, const EntryCache& keys, Selection out,
                   LatentPass& pass);

}  // namespace tandem::cpu
