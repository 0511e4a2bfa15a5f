#pragma once

#include <string_view>

#include "kernels/cuda/card.h"
#include "kernels/cuda/context.h"
#include "kernels/fast_kernels.h"

namespace tandem::cuda {

struct FastKernel {
  enum class Weights { kSixteenBits, kFloat8Arithmetic, kWidened, kAnyButFloat8Arithmetic };

  std::string_view name;
  Operation::Kind kind;
  LibraryCall call;
  Weights weights = Weights::kSixteenBits;
  bool own = false;  // Otherwise it is CUTLASS's.
};

// The fast kernels that a card has, and which of them have been chosen.
class KernelTable : public FastKernels {
 public:
  KernelTable(const Card& card, const Context& context) : card_(card), context_(context) {}

  bool empty() const;
  // Null for the portable kernel. For attention, `rows` are those of the pass's longest range.
  const FastKernel* Chosen(const Operation& operation, int rows) const;

  std::string platform() const override;
  std::vector<FastKernelInfo> For(const Operation& operation) const override;
  int LeastRows(const Operation& operation) const override;
  void Use(KernelChoices choices) override { choices_ = std::move(choices); }

 private:
  const Card& card_;
  const Context& context_;
  KernelChoices choices_;
};

}  // namespace tandem::cuda
