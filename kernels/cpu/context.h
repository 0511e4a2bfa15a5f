#pragma once

#include <memory>
#include <span>

#include "kernels/backend.h"
#include "kernels/cpu/row_ops.h"
#include "kernels/cpu/thread_pool.h"

namespace tandem::cpu {

struct MatMulScratch;

// What the CPU backend shares with its families of operations. It outlives them.
struct Context {
  Precision precision;
  ThreadPool& pool;
  std::span<const RowRange> ranges;  // Of the current pass.
};

std::shared_ptr<AdapterOps> NewAdapterOps(Context& context, MatMulScratch& scratch);
std::shared_ptr<ExpertOps> NewExpertOps(Context& context);
std::shared_ptr<HyperOps> NewHyperOps(Context& context);
std::shared_ptr<LatentOps> NewLatentOps(Context& context);
std::shared_ptr<RecurrentOps> NewRecurrentOps(Context& context);

}  // namespace tandem::cpu
