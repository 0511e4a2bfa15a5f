#pragma once

// Row steps: the small operations between products. A step is made of items, each the work of one
// block. With many items it is a launch of its own. With few, the block that finishes the product
// before it does them in turn, which saves the launch and changes no bit.

#include <cstddef>

#include "kernels/cuda/products/product.h"
#include "kernels/ops/experts.h"
#include "kernels/ops/latent_attention.h"

namespace tandem::cuda {

inline constexpr int kStepThreads = 256;
inline constexpr int kStepWarps = kStepThreads / 32;
// Items take a microsecond or two each, so more would cost more than their launch.
inline constexpr int kMostFusedItems = 4;

enum class StepKind {
  kAdd,
  kNorm,
  kPack,
  kNormalizeHeads,
  kRotateHeads,
  kStoreEntries,
  kRoute,
  kGroup
};

struct AddStep {
  static constexpr StepKind kKind = StepKind::kAdd;
  static constexpr int kItemValues = 32 * kStepThreads;

  int items() const { return DivideUp(size, kItemValues); }

  const float* addend;
  float* sum;
  size_t size;
};

// An item for each row.
struct NormStep {
  static constexpr StepKind kKind = StepKind::kNorm;

  int items() const { return in.rows; }

  Tensor in;
  Tensor out;
  const float* addend;  // Null, or added to `in` first.
  const float* weight;
  float epsilon;
};

// Makes an Operand of rows that cannot be multiplied where they lie. An item for each row.
struct PackStep {
  static constexpr StepKind kKind = StepKind::kPack;

  int items() const { return rows; }

  Tensor in;
  Operand out;
  const int* choices;  // If not null, row r comes from row choices[r] / fan_out of `in`.
  int fan_out;
  int rows;
  int runs;  // Of `columns` in each row: one for each matrix of a block-diagonal stack.
  int columns;
};

// A warp for each head of each row.
struct NormalizeHeadsStep {
  static constexpr StepKind kKind = StepKind::kNormalizeHeads;

  int items() const { return DivideUp(int64_t{in.tensor.rows} * in.count, kStepWarps); }

  Heads in;
  Heads out;
  const float* weight;
  const float* bias;
  float epsilon;
};

struct RotateHeadsStep {
  static constexpr StepKind kKind = StepKind::kRotateHeads;
  static constexpr int kItemPairs = 8 * kStepThreads;

  TANDEM_HOST_DEVICE int64_t pairs() const {
    return int64_t{in.tensor.rows} * in.count * (in.width / 2);
  }
  int items() const { return DivideUp(pairs(), kItemPairs); }

  Heads in;
  Heads out;
  Tensor rotation;
  Pairing pairing;
};

// A warp for each row.
struct StoreEntriesStep {
  static constexpr StepKind kKind = StepKind::kStoreEntries;

  int items() const { return DivideUp(entries.tensor.rows, kStepWarps); }

  Heads entries;
  EntryCache cache;
  PassView pass;
  int planes;
};

// A warp for each row.
struct RouteStep {
  static constexpr StepKind kKind = StepKind::kRoute;
  static constexpr int kItemRows = 4;

  int items() const { return DivideUp(logits.rows, kItemRows); }
  // A warp's shared memory: each expert's score, then its rank, then a sum for each group.
  TANDEM_HOST_DEVICE int warp_floats() const { return 2 * routing.experts + routing.groups; }
  int shared_bytes() const { return static_cast<int>(sizeof(float)) * kItemRows * warp_floats(); }

  Tensor logits;
  ExpertChoices choices;
  const float* bias;
  const float* scales;
  Routing routing;
  bool choose;
};

// A counting sort of the choices by expert.
struct GroupStep {
  static constexpr StepKind kKind = StepKind::kGroup;

  static int items() { return 1; }
  int shared_bytes() const { return static_cast<int>(sizeof(int)) * expert_count; }

  const float* experts;
  Grouping grouping;
  int choices;
  int expert_count;
};

// A step of any kind.
struct AnyStep {
  template <class Step>
  TANDEM_HOST_DEVICE const Step& As() const {
    return *reinterpret_cast<const Step*>(bytes);
  }

  StepKind kind;
  int items;
  int shared_bytes;
  alignas(8) std::byte bytes[128];
};

// Its parameter is an AnyStep, and it has a block for each item.
const void* StepKernelAddress();

template <class Step>
void RunStep(Context& context, Step step);

}  // namespace tandem::cuda
