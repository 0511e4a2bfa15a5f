#pragma once

#include <algorithm>
#include <functional>
#include <span>
#include <vector>

#include "absl/log/check.h"
#include "engine/cache/cache_groups.h"
#include "engine/parallel/communicator.h"
#include "engine/parallel/handoff.h"
#include "engine/parallel/stage.h"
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

// The KV cache, and a pass's way into it.
struct PagedCache {
  std::byte* data = nullptr;  // Page 0.
  const CacheGroups* groups = nullptr;
  std::span<const std::vector<RowRange>> ranges;  // The pass's ranges, with each group's pages.
};

// Where the routed layers of a pass leave the experts that they chose, side by side in their order.
struct ExpertRecord {
  Tensor experts;  // [rows, routed layers * experts for each row]
  int columns_used = 0;
};

// What every layer of one forward pass works with.
struct Pass {
  using Tap = std::function<void(int layer, Tensor output)>;

  Backend& backend;
  Communicator& ranks;
  std::span<const TokenId> tokens;   // [rows]
  const TokenId* winners = nullptr;  // As TokenMap::winners.
  std::span<const RowRange> ranges;
  PagedCache cache;
  Tensor scratch;  // [rows, the columns that are still free]
  SlotView slots;  // Whole slots; a layer adds its own offset.
  Journal journal;
  const Tap* tap = nullptr;               // If set, it is shown each layer's output.
  int* least_free_columns = nullptr;      // If set, it follows how far the scratch has been used.
  AdapterOps* adapters = nullptr;         // Null unless some row has an adapter.
  ExpertRecord* expert_record = nullptr;  // May be null.
  Stage stage;                            // The layers that run.
  Handoff* handoff = nullptr;             // It may be null if those are all.

  void ShowOutput(int layer, Tensor output) const {
    if (tap != nullptr) (*tap)(layer, output);
  }

  // `chosen` is [rows, experts for each row].
  void ShowExperts(Tensor chosen) const {
    if (expert_record == nullptr) return;
    const int first = expert_record->columns_used;
    expert_record->columns_used += chosen.columns;
    CHECK_LE(expert_record->columns_used, expert_record->experts.columns);
    backend.CopyColumns(chosen, 0, expert_record->experts, first, chosen.columns);
  }

  // The pages of a part that StateLayout gave out. The backend's operations use its group's page
  // table from now on.
  KvView Pages(int part) const {
    const CacheGroups::Place place = cache.groups->places[part];
    if (cache.ranges.size() > 1) backend.UsePages(cache.ranges[place.group]);
    return {cache.data + place.offset, cache.groups->page_bytes};
  }

  // Takes [rows, columns] of the scratch. A function that is given a copy of the pass gives back
  // all that it took when it returns.
  Tensor Take(int columns) {
    const int room =
        (columns + 3) / 4 * 4;  // So that every tensor starts at a multiple of 16 bytes.
    CHECK_LE(room, scratch.columns);
    const Tensor taken = {scratch.data, scratch.rows, columns};
    scratch = {scratch.data + static_cast<size_t>(room) * scratch.rows, scratch.rows,
               scratch.columns - room};
    if (least_free_columns != nullptr) {
      *least_free_columns = std::min(*least_free_columns, scratch.columns);
    }
    return taken;
  }

  // Takes [rows * each, columns] of the scratch: `each` rows for every row of the pass.
  Tensor TakeRows(int each, int columns) {
    return {Take(each * columns).data, scratch.rows * each, columns};
  }

  // For values that only products will read; see Backend::AsOperand.
  Tensor TakeOperand(int columns) { return backend.AsOperand(Take(columns)); }

  // Likewise for this rank's share of such values, which ranks exchange as float32.
  Tensor AsShareOfOperand(Tensor memory) const {
    return ranks.size() == 1 ? backend.AsOperand(memory) : memory;
  }

  // All `columns` of a tensor of which `own` is this rank's Communicator::Cover.
  absl::StatusOr<Tensor> Join(Tensor own, int columns, bool as_operand = false) {
    if (own.columns == columns) return own;
    const Tensor memory = TakeRows(own.rows / scratch.rows, columns);
    const Tensor whole = as_operand ? backend.AsOperand(memory) : memory;
    RETURN_IF_ERROR(ranks.Join(backend, own, whole));
    return whole;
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
