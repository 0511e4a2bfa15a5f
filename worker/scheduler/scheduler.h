#pragma once

#include <atomic>
#include <optional>

#include "engine/engine.h"
#include "proto/runtime/mutex.h"
#include "worker/scheduler/batch_planner.h"
#include "worker/scheduler/inbox.h"
#include "worker/scheduler/outbox.h"
#include "worker/scheduler/pass_queue.h"
#include "worker/scheduler/row_reporter.h"
#include "worker/scheduler/speculation/speculator.h"

namespace tandem {

struct SchedulerOptions {
  bool paces_prompts = false;  // See BatchPlanner.
  // Whether the next pass is queued before the last one's rows are read. Unset, it is on a backend
  // that runs apart from the host. On any other that would only delay the rows. With pipeline
  // stages it never is.
  std::optional<bool> overlaps;
  SchedulerClock clock = std::chrono::steady_clock::now;
  ServedVersions* versions = nullptr;  // It must outlive the scheduler. Null has the base alone.
};

// The loop of a worker: it merges the sequences of all routers into forward passes, and reports
// their rows. With overlap, the host does its part of a step while the device runs the last pass:
//
//   host     queue draws N, plan, queue pass N+1, wait ... | report N, queue draws N+1, plan, ...
//   device   ... pass N ...................... | draws N   | pass N+1 ...
//
// Pass N+1 takes its tokens from draws N on the device. Draws N+1 are queued only once the host has
// seen draws N, so penalties, Mirostat and masks work as they do without overlap.
//
// With pipeline stages it instead keeps a pass in flight for each, and gives each pass a share of
// the streams. The last stage is its own:
//
//   first stage   ... pass N+1 ......... | pass N+2 ...
//   last stage    pass N, draws, plan N+2 | pass N+1 ...
class Scheduler {
 public:
  // `send` is called on the thread that steps.
  Scheduler(Engine& engine, Inbox& inbox, Outbox::Send send, SchedulerOptions options = {});

  // Steps until the inbox is closed.
  void Run();
  // Receives, plans, queues one pass and reports. Returns false if there was nothing to do.
  bool Step();

  // These are thread-safe.
  SchedulerLoad load() const;
  bool in_step() const { return in_step_; }

 private:
  // The rest of a Step. These return whether there was anything to do.
  bool RunOneStage();
  bool RunPipeline();
  // Returns whether there were any messages.
  bool Receive();
  // Does the loading that is due between two steps. Returns whether it replaced the weights.
  bool UpdateVersions();
  void AwaitMasks();
  // Whether the next pass can be planned while the rows in flight are unknown.
  bool CanPlanAhead();
  // These return whether there was anything to run. The pipeline is to hold `depth` passes.
  bool PlanAndQueuePass();
  bool PlanAndStartPass(int depth);
  // Waits for the oldest pass of the pipeline, and takes its rows.
  void FinishPass();
  // Learns from the time of a pass whose rows have just been collected, if it `had_rows`.
  void Time(const std::optional<PassFacts>& pass, bool had_rows);
  // Forgets the sequences that have ended, and sends what is to be reported.
  void Report();
  void PublishLoad();

  Engine& engine_;
  Inbox& inbox_;
  const SchedulerClock clock_;
  const bool overlaps_;
  ServedVersions* const versions_;
  Outbox outbox_;
  PrefixCache prefixes_;
  TaskTable tasks_;
  CacheAdmission admission_;
  Speculator speculator_;
  BatchPlanner planner_;
  RowReporter reporter_;
  PassQueue in_flight_;

  std::optional<PassFacts> untimed_pass_;  // The last that was queued.
  TimePoint last_collected_;
  Seconds last_pass_time_{0};
  bool device_behind_ = false;  // A pass has been queued that nothing has waited for.
  uint64_t steps_ = 0;
  uint64_t passes_ = 0;
  std::atomic<bool> in_step_ = false;

  mutable Mutex load_mutex_;
  SchedulerLoad load_ ABSL_GUARDED_BY(load_mutex_);
};

}  // namespace tandem
