#pragma once

#include <span>

#include "absl/functional/function_ref.h"
#include "absl/log/check.h"
#include "engine/parallel/communicator.h"
#include "kernels/backend.h"

namespace tandem {

// Where layers keep what they need to apply a pass's held rows to their slots later.
struct Journal {
  float* data = nullptr;
  int capacity = 0;  // Records.
  // In Model::Forward, the held rows, whose records start at `first_record`. In Model::Replay, each
  // row's record.
  std::span<const int> rows;
  int first_record = 0;

  // The records of the layer that owns these columns.
  Tensor Part(int first_column, int columns) const {
    return {data + static_cast<size_t>(first_column) * capacity, capacity, columns};
  }
};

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
  SlotView slots;  // Whole slots; a layer adds its own offset.
  Journal journal;

  // Takes [rows, columns] of the scratch. A function that is given a copy of the pass gives back
  // all that it took when it returns.
  Tensor Take(int columns) {
    CHECK_LE(columns, scratch.columns);
    const Tensor taken = {scratch.data, scratch.rows, columns};
    scratch = {scratch.data + taken.size(), scratch.rows, scratch.columns - columns};
    return taken;
  }

  // In Model::Forward: keeps the held rows of `x` in their records, from `first_column` on.
  void Record(Tensor x, int first_column) const {
    if (journal.rows.empty()) return;
    const Tensor records = journal.Part(first_column, x.columns);
    backend.GatherRows(x, journal.rows, records.Rows(journal.first_record, journal.rows.size()));
  }

  // In Model::Replay: takes [rows, columns] of the scratch, filled with what Record kept.
  Tensor Recall(int first_column, int columns) {
    const Tensor x = Take(columns);
    backend.GatherRows(journal.Part(first_column, columns), journal.rows, x);
    return x;
  }
};

}  // namespace tandem
