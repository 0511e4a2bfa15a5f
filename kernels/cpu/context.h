#pragma once

#include <memory>
#include <span>
#include <vector>

#include "kernels/backend.h"
#include "kernels/cpu/row_ops.h"
#include "kernels/cpu/thread_pool.h"

namespace tandem::cpu {

// What the CPU backend shares with its families of operations. It outlives them.
struct Context {
  Backend& backend;
  Precision precision;
  ThreadPool& pool;
  std::span<const RowRange> ranges;  // Of the current pass.
  std::vector<CacheSlot> slots;      // [rows]
};

std::shared_ptr<ExpertOps> NewExpertOps(Context& context);
std::shared_ptr<HyperOps> NewHyperOps(Context& context);
std::shared_ptr<LatentOps> NewLatentOps(Context& context);
std::shared_ptr<RecurrentOps> NewRecurrentOps(Context& context);
absl::StatusOr<std::shared_ptr<Transport>> Connect(Context& context, const TransportSetup& setup);

}  // namespace tandem::cpu
