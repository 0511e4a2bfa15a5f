#pragma once

// Kernels that give a portable kernel's very bits in less time, on some cards. None is used until
// it has been chosen, which a worker does once the kernel has passed its check.

#include <map>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/paged_cache.h"
#include "kernels/tensor.h"

namespace tandem {

// A call that a model makes in every pass, less its number of rows.
struct Operation {
  enum class Kind { kProduct, kExperts, kAttention };

  // Such as "product 24576x4096 bf16 gated". Operations of one name take the same kernels.
  std::string name() const {
    if (kind == Kind::kAttention) {
      return absl::StrCat("attention ", attention.heads, "/", attention.kv_heads, "x",
                          attention.head_dim,
                          attention.window > 0 ? absl::StrCat(" window ", attention.window) : "",
                          attention.sees_ahead ? " ahead" : "", attention.fp8_cache ? " fp8" : "");
    }
    return absl::StrCat(kind == Kind::kProduct ? "product " : "experts ",
                        matrix.count > 1 ? absl::StrCat(matrix.count, "x") : "", matrix.rows, "x",
                        matrix.columns, " ", NameOf(matrix.type),
                        IsQuantized(matrix.type) ? absl::StrCat("/", matrix.scale_columns) : "",
                        matrix.gated ? " gated" : "");
  }

  Kind kind = Kind::kProduct;
  MatrixShape matrix;
  int chosen = 0;  // Experts for each row.
  AttentionShape attention;
};

struct FastKernelInfo {
  std::string name;
  // Asynchronous code of our own, in which a race could pass a check. It has yet to run on a card.
  bool experimental = false;
  bool fp8_arithmetic = false;
};

// For an operation's name: each key is a number of rows, from which on its value is the kernel. An
// empty name is the portable kernel, and so is any kernel that is not listed.
using KernelChoices = std::map<std::string, std::map<int, std::string>>;

class FastKernels {
 public:
  virtual ~FastKernels() = default;

  // The card and its driver. A kernel's verdict holds while these and the build stay the same.
  virtual std::string platform() const = 0;
  virtual std::vector<FastKernelInfo> For(const Operation& operation) const = 0;
  // With fewer rows than this, the operation always takes the portable kernel.
  virtual int LeastRows(const Operation& operation) const = 0;
  // Replaces the earlier choices. No choice may change a bit.
  virtual void Use(KernelChoices choices) = 0;
};

}  // namespace tandem
