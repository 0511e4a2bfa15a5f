#pragma once

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "engine/engine.h"
#include "worker/scheduler/task.h"

namespace tandem {

// Has the backend process the tasks' logits, and turns the results into rows for their routers.
class RowReporter {
 public:
  // With `whole_drafts`, all rows of a draft are processed at once where the policy allows. That
  // saves a wait for each right token, but wastes the work on the rows after a wrong one.
  RowReporter(Engine& engine, bool whole_drafts) : engine_(engine), whole_drafts_(whole_drafts) {}

  // Gives the backend every row whose job can be made now, and does not wait. Returns whether there
  // was any. Collect must come before the next call, and before any of the tasks is destroyed.
  bool Start(std::span<Task* const> tasks);
  // Waits for the rows in flight, if any, and adds them to their tasks' reports.
  void Collect();
  // Collect, and then Start and Collect for as long as there are rows.
  void Finish(std::span<Task* const> tasks);

  // Moves the logits that are left, which wait for their masks, out of the next pass's way.
  void Park(std::span<Task* const> tasks);
  // Takes back the memory of a task's parked rows.
  void Unpark(Task& task);

 private:
  void Take(Task& task, const ProcessedRow& row);
  absl::Status Park(Task& task);

  Engine& engine_;
  const bool whole_drafts_;
  PendingRows pending_;
  std::vector<Task*> owners_;                               // Of each row in flight.
  std::multimap<int, std::unique_ptr<Buffer>> spare_rows_;  // By capacity.
};

}  // namespace tandem
