#include "worker/scheduler/scheduler.h"

#include <algorithm>
#include <ranges>

#include "absl/status/status_macros.h"

namespace tandem {
namespace {

// A row of logits is as large as thousands of cached positions, so few are scored in one pass.
constexpr int kMaxScoredRows = 64;
// A sequence that waits for a mask or a draft misses a pass now and then. Its router hears that it
// has left the passes only after this many, so that most passes need no announcement.
constexpr int kStepsToLeavePasses = 4;

// The most rows that its prompt, or its replay, still needs.
int RowsLeft(const Slot* slot) {
  return slot->state != nullptr ? slot->rows_wanted()
                                : static_cast<int>(slot->sequence->tokens().size());
}

int CountPrompts(std::span<Tenant* const> tenants) {
  size_t count = 0;
  for (const Tenant* tenant : tenants) {
    count += tenant->prompts.size() + (tenant->short_of_memory ? 0 : tenant->waiting.size());
  }
  return static_cast<int>(count);
}

bool HasRoom(const PassPlan& plan) {
  return plan.rows_left > 0 && plan.logit_rows_left > 0 && plan.scored_rows_left > 0;
}

}  // namespace

Scheduler::Scheduler(Engine& engine, Inbox& inbox, Send send, bool paces_prompts)
    : engine_(engine),
      inbox_(inbox),
      send_(std::move(send)),
      prefixes_(engine),
      reporter_(engine),
      speculator_(engine, prefixes_),
      paces_prompts_(paces_prompts) {
  Flush();
}

void Scheduler::Run() {
  while (!inbox_.closed()) {
    in_step_ = true;
    const bool busy = Step();
    in_step_ = false;
    if (!busy) inbox_.Await();
  }
}

bool Scheduler::Step() {
  ++steps_;
  bool busy = Receive();
  // Parked rows whose masks have come. Reporting them now gives the router a pass's time for the
  // next ones.
  busy |= reporter_.Process(running_);
  Flush();

  PassPlan plan = Schedule();
  if (!plan.chunks.empty()) {
    speculator_.Extend(plan, std::ranges::count_if(running_, &Slot::awaits_commit));
    AnnouncePass(plan);
    const auto start = Sequence::Clock::now();
    RunPass(plan);
    Receive();
    reporter_.Process(running_);
    Observe(plan, Sequence::Clock::now() - start);
  }
  busy |= !plan.chunks.empty() || std::ranges::any_of(running_, &Slot::ended);
  Flush();
  return busy;
}

SchedulerLoad Scheduler::load() const {
  const std::lock_guard lock(load_mutex_);
  return load_;
}

Scheduler::Census Scheduler::census() const {
  const std::lock_guard lock(load_mutex_);
  return census_;
}

bool Scheduler::Receive() {
  const std::vector<Inbox::Letter> letters = inbox_.TakeAll();
  for (const auto& [session, request] : letters) {
    if (request) {
      if (!watchers_.contains(session)) Watch(session);
      for (const v1::Order& order : request->orders()) Obey(session, order);
      continue;
    }
    watchers_.erase(session);
    for (auto at = slots_.lower_bound({session, 0});
         at != slots_.end() && at->first.first == session; ++at) {
      at->second.ended = true;
      if (Dequeue(at->second)) turned_away_.push_back(&at->second);
    }
  }
  return !letters.empty();
}

void Scheduler::Watch(SessionId session) {
  watchers_.insert(session);
  const std::vector<uint64_t> marks = prefixes_.AllMarks();
  v1::SessionResponse response;
  response.mutable_cached_marks()->Add(marks.begin(), marks.end());
  send_(session, std::move(response));
}

void Scheduler::Enqueue(Slot& slot) {
  tenants_.Join(slot);
  slot.said_in_passes = slot.sequence->opened_alone();
  if (slot.sequence->alone()) {
    waiting_suspects_.insert(&slot);
  } else {
    slot.tenant->waiting.insert(&slot);
    slot.tenant->waiting_by_length.insert(&slot);
  }
  ++waiting_;
  ++waiting_by_session_[slot.session];
}

bool Scheduler::Dequeue(Slot& slot) {
  if (slot.sequence == nullptr) return false;
  if (slot.tenant->waiting.erase(&slot) + waiting_suspects_.erase(&slot) == 0) return false;
  slot.tenant->waiting_by_length.erase(&slot);
  --waiting_;
  if (--waiting_by_session_[slot.session] == 0) waiting_by_session_.erase(slot.session);
  return true;
}

void Scheduler::Obey(SessionId session, const v1::Order& order) {
  const std::pair key(session, order.sequence());
  const auto found = slots_.find(key);
  if (found == slots_.end()) {
    if (!order.has_open()) return;  // It crossed the report that ended the sequence.
    Slot& slot = slots_.emplace(key, Slot{session, order.sequence()}).first->second;
    absl::StatusOr<std::unique_ptr<Sequence>> sequence =
        Sequence::Open(order.open(), engine_.info());
    if (sequence.ok()) {
      slot.sequence = *std::move(sequence);
      Enqueue(slot);
    } else {
      slot.Fail(sequence.status());
      turned_away_.push_back(&slot);
    }
    return;
  }

  Slot& slot = found->second;
  if (slot.ended) return;
  if (order.has_close()) {
    slot.ended = true;
  } else if (!order.has_step()) {
    slot.Fail(absl::InvalidArgumentError("an open sequence takes only step and close orders"));
  } else if (const absl::Status applied = slot.sequence->Apply(order.step()); !applied.ok()) {
    slot.Fail(applied);
  }
  if (slot.ended && Dequeue(slot)) turned_away_.push_back(&slot);
}

PassPlan Scheduler::Schedule() {
  tenants_.CountHoldings(running_);
  for (Slot* slot : running_) {
    if (slot->rows_wanted() > 0) ReserveOrPreempt(*slot);
  }
  PassPlan plan = {.rows_left = engine_.info().max_rows,
                   .logit_rows_left = engine_.info().max_logit_rows,
                   .scored_rows_left = kMaxScoredRows};
  if (!ScheduleSuspects(plan)) ScheduleOthers(plan);
  std::erase_if(plan.chunks, [](const Chunk& chunk) { return chunk.slot->ended; });
  return plan;
}

// Gives the pass to one group of suspects, if any can use it. If the worker dies in such a pass,
// its router has fewer to blame.
bool Scheduler::ScheduleSuspects(PassPlan& plan) {
  std::vector<Slot*> suspects;
  for (Slot* slot : running_) {
    if (!slot->sequence->opened_alone()) break;
    if (slot->sequence->alone() && slot->rows_wanted() > 0) suspects.push_back(slot);
  }
  suspects.insert(suspects.end(), waiting_suspects_.begin(), waiting_suspects_.end());
  for (Slot* slot : suspects) {
    const bool same_group =
        slot->session == suspects[0]->session &&
        slot->sequence->suspect_group() == suspects[0]->sequence->suspect_group();
    if (!same_group || slot->ended) continue;
    if (!HasRoom(plan) || (slot->state == nullptr && !Admit(*slot))) break;
    AddChunk(*slot, plan, plan.rows_left);
  }
  return !plan.chunks.empty();
}

void Scheduler::ScheduleOthers(PassPlan& plan) {
  if (paces_prompts_ && tenants_.shared()) {
    plan.rows_left = std::min(plan.rows_left, row_budget_.rows());
  }
  const std::vector<Slot*> decoders = tenants_.SortOut(running_);
  const std::vector<Tenant*> prompters = tenants_.WithPrompts();
  // One key's streams must leave rows for another key to start with.
  const bool keeps_rows = tenants_.size() > 1 && !prompters.empty();
  const int room = std::min(plan.rows_left, plan.logit_rows_left);
  AddDecoders(decoders, plan, keeps_rows ? room - std::max(1, room / 4) : room);

  const int decoding_rows = plan.chunks.size();
  const int held_back =
      paces_prompts_
          ? std::max(0, plan.rows_left - pacer_.PromptRows(decoding_rows, CountPrompts(prompters)))
          : 0;
  plan.rows_left -= held_back;
  for (Tenant* tenant : prompters) {
    // One that has more streams than rows has had its share.
    if (tenant->decoders_left > 0) {
      tenant->short_of_memory = false;
      continue;
    }
    const bool is_first = plan.chunks.size() == decoding_rows;
    AddPrompts(*tenant, plan);
    if (is_first && plan.chunks.size() > decoding_rows) tenant->last_turn = steps_;
  }
  plan.rows_left += held_back;  // For the other decoders, and for drafts.
  if (keeps_rows) AddDecoders(decoders, plan, plan.rows_left);
}

void Scheduler::AddDecoders(std::span<Slot* const> decoders, PassPlan& plan, int most_rows) const {
  for (Slot* slot : decoders) {
    if (most_rows == 0) return;
    const int added = AddChunk(*slot, plan, 1);
    most_rows -= added;
    slot->tenant->decoders_left -= added;
  }
}

void Scheduler::AddPrompts(Tenant& tenant, PassPlan& plan) {
  const bool admits = waiting_suspects_.empty() && !tenants_.MustYieldMemory(tenant);
  LetShortPromptsPass(tenant, admits && !tenant.short_of_memory, plan);
  for (Slot* slot : tenant.prompts) AddChunk(*slot, plan, plan.rows_left);
  // A sequence is admitted only when it can start, to find all that those before it have cached.
  while (admits && !tenant.waiting.empty() && HasRoom(plan)) {
    Slot& oldest = **tenant.waiting.begin();
    tenant.short_of_memory = !Admit(oldest);
    if (tenant.short_of_memory) break;
    AddChunk(oldest, plan, plan.rows_left);
  }
}

// Gives up to half of the rows to prompts at most half as long as what is left of the oldest.
// Those of like length keep their order, and so find each other's prefixes. Nothing passes a
// replay, or takes the memory that the oldest waits for.
void Scheduler::LetShortPromptsPass(Tenant& tenant, bool admits, PassPlan& plan) {
  std::vector<Slot*> started = tenant.prompts;
  std::erase_if(started, [](const Slot* slot) { return slot->ended; });
  if (started.empty() && tenant.waiting.empty()) return;
  const Slot* oldest = started.empty() ? *tenant.waiting.begin() : started.front();
  if (oldest->sequence->is_replay()) return;
  const int longest = RowsLeft(oldest) / 2;
  std::ranges::sort(started, std::greater(), RowsLeft);
  for (int rows = plan.rows_left / 2; rows > 0 && HasRoom(plan);) {
    Slot* next = admits && !tenant.waiting.empty() ? *tenant.waiting_by_length.begin() : nullptr;
    if (!started.empty() && (next == nullptr || RowsLeft(started.back()) <= RowsLeft(next))) {
      next = started.back();
      started.pop_back();
    }
    if (next == nullptr || RowsLeft(next) > longest) return;
    if (next->ended) continue;
    if (next->state == nullptr) admits = Admit(*next);
    if (next->state != nullptr) rows -= AddChunk(*next, plan, rows);
  }
}

// A sequence may be its own victim. Even alone that makes progress: opened again, it shares the
// cached blocks that it had computed a second time.
void Scheduler::ReserveOrPreempt(Slot& slot) {
  while (!slot.ended && !prefixes_.Reserve(*slot.state, slot.sequence->wanted_length())) {
    Slot* stalled = YoungestStalled();
    Preempt(stalled != nullptr ? *stalled
                               : *Tenants::YoungestOfLargest(running_, &Holding::tokens));
  }
}

bool Scheduler::PreemptFor(const Slot& waiter, int64_t Holding::* measure) {
  Slot* victim = YoungestStalled();
  if (victim == nullptr) victim = Tenants::VictimFor(waiter, running_, measure);
  if (victim != nullptr) Preempt(*victim);
  return victim != nullptr;
}

bool Scheduler::Admit(Slot& slot) {
  const int most_states = engine_.info().max_sequences;
  const auto has_state = [](const Slot* other) { return other->state != nullptr; };
  const bool full = most_states > 0 && std::ranges::count_if(running_, has_state) >= most_states;
  if (full && !PreemptFor(slot, &Holding::sequences)) return false;
  const Sequence& sequence = *slot.sequence;
  const absl::Status started = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(slot.state, engine_.NewState());
    ASSIGN_OR_RETURN(slot.fork, prefixes_.Restore(sequence.tenant(),
                                                  sequence.tokens().first(sequence.next_row() - 1),
                                                  *slot.state));
    if (slot.fork == slot.state->length()) slot.fork = 0;
    return absl::OkStatus();
  }();
  while (started.ok() && !prefixes_.Reserve(*slot.state, sequence.tokens().size())) {
    if (PreemptFor(slot, &Holding::tokens)) continue;
    slot.state = nullptr;
    return false;
  }
  Dequeue(slot);
  running_.insert(std::ranges::upper_bound(running_, &slot, Older()), &slot);
  if (started.ok()) {
    Tenants::Hold(slot);
    slot.Report().set_cached_tokens(slot.state->length());
  } else {
    slot.state = nullptr;
    slot.Fail(started);
  }
  return true;
}

// Of those whose client is not reading.
Slot* Scheduler::YoungestStalled() const {
  for (Slot* slot : running_ | std::views::reverse) {
    if (!slot->ended && slot->sequence->stalled()) return slot;
  }
  return nullptr;
}

void Scheduler::Preempt(Slot& slot) {
  ++preemptions_;
  Tenants::Release(slot);
  slot.Report().set_dropped(true);
  slot.ended = true;
  Release(slot);
}

int Scheduler::AddChunk(Slot& slot, PassPlan& plan, int most_rows) const {
  if (slot.rows_wanted() <= 0 || slot.planned_in == steps_) return 0;
  // Positions before this one need no logits.
  const int plain_rows = slot.sequence->next_row() - 1 - slot.state->length();
  const bool scores = slot.sequence->next_row() < slot.sequence->tokens().size();
  const int most_logits = std::min(plan.logit_rows_left, scores ? plan.scored_rows_left : 1);
  int rows = std::min({slot.rows_wanted(), plan.rows_left, most_rows, plain_rows + most_logits});
  if (slot.fork > 0 && slot.fork >= slot.state->length()) {
    rows = std::min(rows, slot.fork + 1 - slot.state->length());
  }
  if (rows == 0) return 0;
  slot.planned_in = steps_;
  const int logit_rows = std::max(0, rows - plain_rows);
  plan.chunks.push_back({&slot, rows, logit_rows});
  plan.rows_left -= rows;
  plan.logit_rows_left -= logit_rows;
  if (scores) plan.scored_rows_left -= logit_rows;
  return rows;
}

void Scheduler::AnnouncePass(const PassPlan& plan) {
  const bool of_suspects = plan.chunks[0].slot->sequence->alone();
  std::map<SessionId, v1::SessionResponse> responses;
  const auto announce = [&](Slot* slot) {
    const bool in_pass = slot->planned_in == steps_;
    if (slot->ended || in_pass == slot->said_in_passes) return;
    const bool must_be_exact = of_suspects || slot->sequence->alone();
    if (!in_pass && !must_be_exact && steps_ - slot->planned_in <= kStepsToLeavePasses) return;
    slot->said_in_passes = in_pass;
    v1::SessionResponse& response = responses[slot->session];
    (in_pass ? response.mutable_joined_passes() : response.mutable_left_passes())->Add(slot->id);
  };
  std::ranges::for_each(running_, announce);
  std::ranges::for_each(waiting_suspects_, announce);
  for (auto& [session, response] : responses) send_(session, std::move(response));
}

void Scheduler::RunPass(const PassPlan& plan) {
  StackedStep step;
  int rows = 0;
  for (const Chunk& chunk : plan.chunks) {
    const int drafted = chunk.draft.size();
    const RowState row_state =
        chunk.rows + drafted == 1 ? RowState::kPerSequence : RowState::kShared;
    if (row_state == RowState::kShared || step.groups.empty() ||
        step.groups.back().row_state == RowState::kShared) {
      step.groups.push_back({row_state});
    }
    RowGroup& group = step.groups.back();
    const auto tokens =
        chunk.slot->sequence->tokens().subspan(chunk.slot->state->length(), chunk.rows);
    group.states.push_back(chunk.slot->state.get());
    group.tokens.insert(group.tokens.end(), tokens.begin(), tokens.end());
    group.tokens.insert(group.tokens.end(), chunk.draft.begin(), chunk.draft.end());
    group.tentative_rows = drafted;
    const int end = chunk.slot->state->length() + chunk.rows;
    group.waypoint = chunk.rows > 1 && end < chunk.slot->sequence->tokens().size() &&
                     end != chunk.slot->fork + 1;
    rows += chunk.rows + drafted;
    for (int row = rows - chunk.logit_rows - drafted; row < rows; ++row) {
      step.logit_rows.push_back(row);
    }
  }

  const absl::StatusOr<StepOutputs> outputs = engine_.Forward(step);
  ++passes_;
  int first_logits = 0;
  for (const auto& [slot, chunk_rows, logit_rows, draft] : plan.chunks) {
    if (!outputs.ok()) {
      slot->Fail(outputs.status());
      continue;
    }
    slot->logits = outputs->logits.Rows(first_logits, logit_rows + draft.size());
    first_logits += slot->logits.rows;
    slot->awaits_commit = !draft.empty();
    slot->sequence->Verify(draft);
    if (chunk_rows > 1 || slot->sequence->IsPromptRow(slot->state->length() - 1)) {
      slot->bookmark = prefixes_.Insert(slot->sequence->tenant(), slot->sequence->tokens(),
                                        *slot->state, slot->bookmark);
    }
  }
}

void Scheduler::Observe(const PassPlan& plan, std::chrono::duration<double> time) {
  int prompt_rows = 0;
  for (const Chunk& chunk : plan.chunks) prompt_rows += chunk.rows > 1 ? chunk.rows : 0;
  speculator_.Observe(plan, time);
  row_budget_.Observe(plan.rows(), time.count());
  pacer_.Observe(plan.rows() - prompt_rows, prompt_rows, time.count());
}

void Scheduler::Release(Slot& slot) {
  if (slot.state != nullptr) {
    prefixes_.Insert(slot.sequence->tenant(), slot.sequence->tokens(), *slot.state);
  }
  slot.state = nullptr;
  slot.bookmark.reset();
  reporter_.Unpark(slot);
}

// Forgets the sequences that have ended, and sends what is to be reported.
void Scheduler::Flush() {
  std::map<SessionId, v1::SessionResponse> responses;
  const auto settle = [&](Slot* slot) {
    if (slot->report) *responses[slot->session].add_reports() = *std::exchange(slot->report, {});
    if (!slot->ended && !slot->sequence->finished()) return false;
    Release(*slot);
    tenants_.Leave(*slot);
    slots_.erase({slot->session, slot->id});
    return true;
  };
  std::erase_if(running_, settle);
  std::erase_if(turned_away_, settle);
  for (const auto [mark, cached] : prefixes_.TakeNews()) {
    for (const SessionId session : watchers_) {
      v1::SessionResponse& response = responses[session];
      (cached ? response.mutable_cached_marks() : response.mutable_evicted_marks())->Add(mark);
    }
  }
  Publish();
  for (auto& [session, response] : responses) send_(session, std::move(response));
}

void Scheduler::Publish() {
  const EngineInfo& info = engine_.info();
  Census census = {.steps = steps_, .all = {static_cast<int>(slots_.size()), waiting_}};
  for (const auto [session, count] : waiting_by_session_)
    census.by_session[session] = {count, count};
  for (const Slot* slot : running_) {
    ++census.by_session[slot->session].sequences;
    census.held_tokens += slot->state->length();
  }
  // Shared prefixes were counted for each of their sequences.
  census.held_tokens = std::min(census.held_tokens, info.cache_tokens - engine_.free_tokens());

  const std::lock_guard lock(load_mutex_);
  census_ = std::move(census);
  load_.running = running_.size();
  load_.waiting = waiting_;
  load_.free_tokens = engine_.free_tokens();
  load_.prefix_tokens = prefixes_.tokens();
  load_.cache_tokens = info.cache_tokens;
  load_.passes = passes_;
  load_.preemptions = preemptions_;
}

}  // namespace tandem
