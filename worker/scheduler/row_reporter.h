#pragma once

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "engine/engine.h"
#include "worker/scheduler/slot.h"

namespace tandem {

// Turns the slots' logits into rows for their routers.
class RowReporter {
 public:
  explicit RowReporter(Engine& engine) : engine_(engine), backend_(engine.backend()) {}

  // Processes every row that can be, and parks those whose masks are late, so that the next pass
  // need not wait for them. Returns whether any row was processed.
  bool Process(std::span<Slot* const> slots);

  // Takes back the memory of a slot's parked rows.
  void Unpark(Slot& slot);

 private:
  bool ProcessWave(std::span<Slot* const> slots);
  void Advance(Slot& slot);
  absl::Status Park(Slot& slot);

  Engine& engine_;
  Backend& backend_;
  std::multimap<int, std::unique_ptr<Buffer>> spare_rows_;  // By capacity.
};

}  // namespace tandem
