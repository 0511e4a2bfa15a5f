#pragma once

#include <cstddef>
#include <memory>

#include "router/dispatch/dispatcher.h"
#include "router/request/inference.h"
#include "router/request/served_model.h"
#include "router/request/task_pool.h"
#include "router/sampling/grammar/grammar_compiler.h"

namespace tandem {

// Turns requests into jobs on threads of its own, within their memory accounts, and hands those to
// the dispatcher. Thread-safe. The model and the dispatcher must outlive it.
class Preparer {
 public:
  Preparer(const ServedModel& model, Dispatcher& dispatcher, size_t grammar_bytes);
  ~Preparer();

  // As the methods of Inference with these names.
  void Offload(const Caller& caller, TaskPool::Task task);
  std::shared_ptr<ChoiceSource> Share(Inference::SharedRequest prompt,
                                      Inference::SharedRequest settings);

 private:
  class Source;
  struct PendingChoice;

  void CompileAndLaunch(const PendingChoice& choice, Job job);
  void Launch(const PendingChoice& choice, Job job);

  const ServedModel& model_;
  Dispatcher& dispatcher_;
  // Ends refused calls on a thread of its own, so that under overload a refusal is still prompt.
  // The sinks of running calls share ownership of it.
  const std::shared_ptr<TaskPool> refusals_ = std::make_shared<TaskPool>(1);
  // Large requests have threads of their own, so that no small one waits for them.
  TaskPool small_work_;
  TaskPool large_work_;
  GrammarCompiler grammars_;  // Posts to the pools until it is destroyed.
};

}  // namespace tandem
