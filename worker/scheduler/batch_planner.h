#pragma once

#include <cstdint>
#include <span>

#include "worker/scheduler/cache_admission.h"
#include "worker/scheduler/pass_plan.h"
#include "worker/scheduler/prompt_pacer.h"
#include "worker/scheduler/row_budget.h"

namespace tandem {

// Continuous batching with chunked prefill: a pass gets a row for each sequence that is decoding,
// and then chunks of prompts. API keys take turns. Within a key the oldest goes first, but short
// prompts may pass long ones.
class BatchPlanner {
 public:
  // The references must outlive it. With `paces_prompts`, the size of a prompt's chunks, and of a
  // pass while keys share the worker, depends on how long passes take.
  BatchPlanner(const EngineInfo& engine, TaskTable& tasks, CacheAdmission& admission,
               const PassCosts& costs, bool paces_prompts)
      : engine_(engine),
        tasks_(tasks),
        admission_(admission),
        paces_prompts_(paces_prompts),
        pacer_(costs) {}

  // Admits the tasks that it gives their first rows, and sets `planned_in` of all that get any. The
  // work is shared out so that a pipeline can have `depth` passes in flight.
  PassPlan Plan(uint64_t step, TimePoint now, int depth = 1);
  void Observe(const PassFacts& pass, Seconds time);

 private:
  bool AddSuspects(PassPlan& plan);
  void AddOthers(PassPlan& plan);
  // Leaves the last of `decoders` for the next passes, if they are more than this one's share of
  // all streams. Returns that share.
  int ShareOutStreams(std::vector<Task*>& decoders) const;
  // The most rows of prompts that leave some for the next passes.
  int ShareOutPrompts(std::span<Tenant* const> tenants) const;
  void AddDecoders(std::span<Task* const> decoders, PassPlan& plan, int most_rows) const;
  void AddPrompts(Tenant& tenant, PassPlan& plan);
  void LetShortPromptsPass(Tenant& tenant, bool admits, PassPlan& plan);
  // Returns the rows that it added.
  int AddChunk(Task& task, PassPlan& plan, int most_rows) const;

  const EngineInfo& engine_;
  TaskTable& tasks_;
  CacheAdmission& admission_;
  const bool paces_prompts_;
  PromptPacer pacer_;
  RowBudget row_budget_;
  // Of the pass that is being planned.
  uint64_t step_ = 0;
  TimePoint now_;
  int depth_ = 1;
};

}  // namespace tandem
