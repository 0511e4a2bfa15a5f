#include "worker/scheduler/scheduler.h"

#include <algorithm>
#include <utility>

namespace tandem {
namespace {

// An idle scheduler steps this often, since time alone changes which sequences may be preempted.
constexpr Seconds kIdlePeriod(0.5);

}  // namespace

Scheduler::Scheduler(Engine& engine, Inbox& inbox, Outbox::Send send, SchedulerOptions options)
    : engine_(engine),
      inbox_(inbox),
      clock_(std::move(options.clock)),
      overlaps_(engine.info().stages == 1 &&
                options.overlaps.value_or(engine.backend().asynchronous())),
      versions_(options.versions),
      outbox_(std::move(send)),
      prefixes_(engine.cache()),
      tasks_(engine.info(), versions_),
      admission_(engine.cache(), prefixes_, tasks_),
      speculator_(engine, prefixes_, clock_),
      planner_(engine.info(), tasks_, admission_, speculator_.costs(), options.paces_prompts),
      reporter_(engine,
                /*whole_drafts=*/options.overlaps.value_or(engine.backend().asynchronous())),
      in_flight_(engine, prefixes_) {
  PublishLoad();
}

void Scheduler::Run() {
  while (!inbox_.closed()) {
    in_step_ = true;
    const bool busy = Step();
    in_step_ = false;
    const bool updated = UpdateVersions();
    if (!busy && !updated) inbox_.Await(kIdlePeriod);
  }
}

bool Scheduler::Step() {
  ++steps_;
  const bool received = Receive();
  const bool worked = engine_.info().stages == 1 ? RunOneStage() : RunPipeline();
  const bool frees_memory = std::ranges::any_of(tasks_.running(), &Task::ended);
  Report();
  return received || worked || frees_memory;
}

bool Scheduler::RunOneStage() {
  AwaitMasks();
  // With overlap these are the last pass's rows. Otherwise they are parked ones whose masks came.
  const bool has_rows = reporter_.Start(tasks_.running());
  const std::optional<PassFacts> last_pass = std::exchange(untimed_pass_, {});

  bool queued = false;
  if (overlaps_ && CanPlanAhead()) {
    for (Task* task : tasks_.running()) {
      if (task->rows_in_flight > 0) task->sequence->ExpectWinner();
    }
    queued = PlanAndQueuePass();
    reporter_.Collect();
    Time(last_pass, has_rows);
  } else {
    reporter_.Finish(tasks_.running());
    Time(last_pass, has_rows);
    Report();  // Now, so that the routers have a pass's time to make the next masks.
    queued = PlanAndQueuePass();
  }
  if (queued && !overlaps_) {
    Receive();
    reporter_.Finish(tasks_.running());
    Time(std::exchange(untimed_pass_, {}), /*had_rows=*/true);
  }
  return has_rows || queued;
}

bool Scheduler::RunPipeline() {
  const bool has_rows = reporter_.Start(tasks_.running());  // Parked ones, whose masks came.
  reporter_.Finish(tasks_.running());
  Report();
  // A suspect's pass must be the only one, and the engine drafts only while none is in flight.
  const bool one_by_one = tasks_.has_suspects() || speculator_.WantsDrafter(tasks_.running());
  const int depth = one_by_one ? 1 : engine_.info().stages;
  const bool started = in_flight_.size() < depth && PlanAndStartPass(depth);
  if (in_flight_.empty()) return has_rows || started;
  if (!started || in_flight_.size() >= depth) FinishPass();
  return true;
}

void Scheduler::FinishPass() {
  reporter_.Park(tasks_.running());
  const PassFacts pass = in_flight_.Finish();
  const bool has_rows = reporter_.Start(tasks_.running());
  reporter_.Finish(tasks_.running());
  // Without rows to wait for, a device may only have queued the pass.
  if (!has_rows && engine_.backend().asynchronous()) return;
  if (pass.follows_prompt && pass.prompt_rows == 0) return;
  const Seconds time = clock_() - pass.queued;
  speculator_.Observe(pass, time);
  planner_.Observe(pass, time);
}

SchedulerLoad Scheduler::load() const {
  const MutexLock lock(load_mutex_);
  return load_;
}

bool Scheduler::Receive() {
  const std::vector<Inbox::Message> messages = inbox_.TakeAll();
  for (const auto& [session, kind, request] : messages) {
    if (kind == Inbox::Kind::kOpened) outbox_.OpenSession(session, prefixes_.AllMarks());
    for (const v1::Order& order : request.orders()) {
      if (!order.has_wanted()) {
        tasks_.Apply(session, order, clock_());
      } else if (versions_ != nullptr) {
        versions_->OnWanted(session, order.wanted());
      }
    }
    if (kind == Inbox::Kind::kClosed) {
      outbox_.CloseSession(session);
      tasks_.EndSession(session);
      if (versions_ != nullptr) versions_->OnSessionEnded(session);
    }
  }
  return !messages.empty();
}

bool Scheduler::UpdateVersions() {
  if (versions_ == nullptr) return false;
  versions_->Poll([&] {
    while (!in_flight_.empty()) FinishPass();
  });
  if (!tasks_.empty() || !versions_->MayReplaceWeights()) return false;
  prefixes_.Clear();
  Report();
  versions_->ReplaceWeights();
  return true;
}

// A router makes a row's mask from the row before, which it got as the last pass began. If the mask
// came after the next pass had been queued, its sequence would miss that pass. So the host waits
// for masks through half of the running pass, which leaves it the other half to plan in.
void Scheduler::AwaitMasks() {
  if (!untimed_pass_) return;
  const auto lacks_mask = [](const Task* task) {
    return !task->ended && task->logits.rows > 0 && task->parked_logits == nullptr &&
           task->sequence->awaits_mask();
  };
  const TimePoint began = std::max(untimed_pass_->queued, last_collected_);
  while (!inbox_.closed() && std::ranges::any_of(tasks_.running(), lacks_mask)) {
    const Seconds left = last_pass_time_ / 2 - (clock_() - began);
    if (left <= Seconds::zero()) return;
    inbox_.Await(left);
    if (!Receive()) return;
  }
}

bool Scheduler::CanPlanAhead() {
  // A suspect must be known to be cleared before it shares a pass.
  if (tasks_.has_suspects()) return false;
  for (Task* task : tasks_.running()) {
    if (task->ended) continue;
    const Sequence& sequence = *task->sequence;
    if (task->rows_in_flight == 0) {
      if (task->logits.rows > 0 && !sequence.awaits_mask()) return false;
      continue;
    }
    const bool only_draws = !task->awaits_commit && sequence.next_row() == sequence.tokens().size();
    // Preempting for the next row would lose the one in flight.
    if (!only_draws || !prefixes_.Reserve(*task->state, task->state->length() + 1)) return false;
  }
  return !speculator_.WouldDraftAfterDraws(tasks_.running());
}

bool Scheduler::PlanAndQueuePass() {
  if (!PlanAndStartPass(/*depth=*/1)) return false;
  if (!in_flight_.empty()) untimed_pass_ = in_flight_.Finish();
  return true;
}

bool Scheduler::PlanAndStartPass(int depth) {
  reporter_.Park(tasks_.running());
  if (versions_ != nullptr && versions_->paused()) return false;
  PassPlan plan = planner_.Plan(steps_, clock_(), depth);
  if (plan.chunks.empty()) return false;
  PassFacts facts = speculator_.AddDrafts(plan, tasks_.running(), /*may_draft=*/in_flight_.empty());
  facts.rows = plan.rows();
  for (const Chunk& chunk : plan.chunks) facts.prompt_rows += chunk.rows > 1 ? chunk.rows : 0;
  outbox_.AddPassMembers(plan, tasks_, steps_);
  outbox_.Flush();

  facts.queued = clock_();
  in_flight_.Start(std::move(plan), facts);
  ++passes_;
  return true;
}

// A pass begins when it is queued, or else when the one before it ends. That is known only if both
// had rows to wait for.
void Scheduler::Time(const std::optional<PassFacts>& pass, bool had_rows) {
  if (!had_rows) {
    device_behind_ |= pass.has_value();
    return;
  }
  const TimePoint earlier = std::exchange(last_collected_, clock_());
  if (std::exchange(device_behind_, false) || !pass) return;
  last_pass_time_ = last_collected_ - std::max(pass->queued, earlier);
  speculator_.Observe(*pass, last_pass_time_);
  planner_.Observe(*pass, last_pass_time_);
}

void Scheduler::Report() {
  tasks_.Sweep([&](Task& task, bool over) {
    outbox_.AddReport(task);
    if (!over) return;
    admission_.Release(task);
    reporter_.Unpark(task);
  });
  outbox_.AddCacheChanges(prefixes_.TakeChanges());
  PublishLoad();
  outbox_.Flush();
}

void Scheduler::PublishLoad() {
  const CacheManager& cache = engine_.cache();
  SchedulerLoad load = {.cache_tokens = cache.info().cache_tokens,
                        .free_tokens = cache.free_tokens(),
                        .prefix_tokens = cache.shared_tokens(),
                        .steps = steps_,
                        .passes = passes_,
                        .preemptions = admission_.preemptions()};
  tasks_.Count(load);
  int64_t lengths = 0;
  for (const Task* task : tasks_.running()) {
    if (task->state != nullptr) lengths += task->state->length();
  }
  // Shared prefixes were counted for each of their sequences, and windows in full.
  load.held_tokens = std::min<int64_t>(lengths, load.cache_tokens - load.free_tokens);

  const MutexLock lock(load_mutex_);
  load_ = std::move(load);
}

}  // namespace tandem
