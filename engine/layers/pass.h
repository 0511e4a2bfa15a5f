#pragma once

#include <span>

#include "absl/functional/function_ref.h"
#include "absl/log/check.h"
#include "engine/layers/communicator.h"
#include "kernels/backend.h"

namespace tandem {

// What every layer of one forward pass works with.
struct Pass {
  Backend& backend;
  Communicator& ranks;
  std::span<const TokenId> tokens;  // [rows]
  std::span<const RowRange> ranges;
  KvView cache;    // Whole pages; a layer adds its own offset.
  Tensor scratch;  // [rows, the columns that are still free]
  // To be called with each layer's output.
  absl::FunctionRef<void(int layer, Tensor output)> tap;

  // Takes [rows, columns] of the scratch. A function that is given a copy of the pass gives back
  // all that it took when it returns.
  Tensor Take(int columns) {
    CHECK_LE(columns, scratch.columns);
    const Tensor taken = {scratch.data, scratch.rows, columns};
    scratch = {scratch.data + taken.size(), scratch.rows, scratch.columns - columns};
    return taken;
  }
};

}  // namespace tandem
