#pragma once

// The operations that touch each row once.

#include <span>

#include "kernels/backend.h"
#include "kernels/cpu/thread_pool.h"

namespace tandem::cpu {

// Rows in a task: fewer are not worth waking another thread for.
inline constexpr int kRowGrain = 16;

// Where a row's key and value go.
struct StorePlace {
  int32_t page;
  int position;  // In its sequence.
};

struct RotateArgs {
  AttentionShape shape;
  HeadNorms norms;
  Tensor rotation;
  Tensor qkv;
  KvView cache;
  std::span<const StorePlace> places;  // [rows]
  Precision precision;
};

void AddRows(Tensor addend, Tensor sum, ThreadPool& pool);
void RescaleRows(Tensor values, float factor, float bound, ThreadPool& pool);
void ActivateRows(const Activation& activation, Tensor gates, Tensor values, ThreadPool& pool);
void NormalizeRows(Tensor in, Tensor weight, float epsilon, Tensor out, ThreadPool& pool);
void AddAndNormalizeRows(Tensor addend, Tensor sum, Tensor weight, float epsilon, Tensor out,
                         ThreadPool& pool);
void RotateAndStoreRows(const RotateArgs& args, ThreadPool& pool);

}  // namespace tandem::cpu
