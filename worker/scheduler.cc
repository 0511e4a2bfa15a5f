#include "worker/scheduler.h"

#include <algorithm>
#include <ranges>
#include <tuple>

#include "absl/status/status_macros.h"

namespace tandem {
namespace {

// A row of logits is as large as thousands of cached positions, so few are scored in one pass.
constexpr int kMaxScoredRows = 64;

int RowsWanted(const Slot& slot) {
  if (slot.ended || slot.logits.rows > 0) return 0;
  return slot.sequence->wanted_length() - slot.state->length();
}

// The most rows that its prompt, or its replay, still needs.
int RowsLeft(const Slot* slot) {
  return slot->state != nullptr ? RowsWanted(*slot)
                                : static_cast<int>(slot->sequence->tokens().size());
}

bool HasRoom(const PassPlan& plan) {
  return plan.rows_left > 0 && plan.logit_rows_left > 0 && plan.scored_rows_left > 0;
}

}  // namespace

bool Scheduler::Older::operator()(const Slot* a, const Slot* b) const {
  const auto rank = [](const Slot* slot) {
    return std::tuple(!slot->sequence->opened_alone(), slot->sequence->arrival(), slot->session,
                      slot->id);
  };
  return rank(a) < rank(b);
}

bool Scheduler::Shorter::operator()(const Slot* a, const Slot* b) const {
  const size_t first = a->sequence->tokens().size();
  const size_t second = b->sequence->tokens().size();
  return first != second ? first < second : Older()(a, b);
}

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

v1::GetLoadResponse Scheduler::load() const {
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
      if (request->watch()) Watch(session);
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
  waiting_.insert(&slot);
  waiting_by_length_.insert(&slot);
  ++waiting_by_session_[slot.session];
}

bool Scheduler::Dequeue(Slot& slot) {
  if (slot.sequence == nullptr || waiting_.erase(&slot) == 0) return false;
  waiting_by_length_.erase(&slot);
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
  for (Slot* slot : running_) {
    if (RowsWanted(*slot) > 0) ReserveOrPreempt(*slot);
  }
  PassPlan plan = {.rows_left = engine_.info().max_rows,
                   .logit_rows_left = engine_.info().max_logit_rows,
                   .scored_rows_left = kMaxScoredRows};
  if (ScheduleAlone(plan)) return plan;
  for (Slot* slot : running_) {
    if (RowsWanted(*slot) == 1) AddChunk(*slot, plan, 1);
  }
  const int decoding_rows = plan.chunks.size();
  const int held_back =
      paces_prompts_
          ? std::max(0, plan.rows_left - pacer_.PromptRows(decoding_rows, CountPrompts()))
          : 0;
  plan.rows_left -= held_back;
  LetShortPromptsPass(plan);
  for (Slot* slot : running_) {
    if (RowsWanted(*slot) > 1) AddChunk(*slot, plan, plan.rows_left);
  }
  // A sequence is admitted only when it can start, to find all that those before it have cached.
  if (waiting_.empty()) short_of_memory_ = false;
  while (!waiting_.empty() && HasRoom(plan)) {
    Slot& oldest = **waiting_.begin();
    short_of_memory_ = oldest.sequence->alone() || !Admit(oldest);
    if (short_of_memory_) break;
    AddChunk(oldest, plan, plan.rows_left);
  }
  std::erase_if(plan.chunks, [](const Chunk& chunk) { return chunk.slot->ended; });
  plan.rows_left += held_back;  // For drafts.
  return plan;
}

int Scheduler::CountPrompts() const {
  return std::ranges::count_if(running_, [](const Slot* slot) { return RowsWanted(*slot) > 1; }) +
         (short_of_memory_ ? 0 : std::ssize(waiting_));
}

// If the worker dies in such a pass, its router knows whom to blame.
bool Scheduler::ScheduleAlone(PassPlan& plan) {
  if (!waiting_.empty() && (*waiting_.begin())->sequence->alone()) Admit(**waiting_.begin());
  for (Slot* slot : running_) {
    if (!slot->sequence->opened_alone()) break;
    if (slot->sequence->alone() && AddChunk(*slot, plan, plan.rows_left) > 0) return true;
  }
  return false;
}

// Gives up to half of the rows to prompts at most half as long as what is left of the oldest.
// Those of like length keep their order, and so find each other's prefixes. Nothing passes a
// replay, or takes the memory that the oldest waits for.
void Scheduler::LetShortPromptsPass(PassPlan& plan) {
  std::vector<Slot*> started;
  std::ranges::copy_if(running_, std::back_inserter(started),
                       [](const Slot* slot) { return RowsWanted(*slot) > 1; });
  if (started.empty() && waiting_.empty()) return;
  const Slot* oldest = started.empty() ? *waiting_.begin() : started.front();
  if (oldest->sequence->is_replay()) return;
  const int longest = RowsLeft(oldest) / 2;
  std::ranges::sort(started, std::greater(), RowsLeft);
  bool admits = !short_of_memory_;
  for (int rows = plan.rows_left / 2; rows > 0 && HasRoom(plan);) {
    Slot* next = admits && !waiting_.empty() ? *waiting_by_length_.begin() : nullptr;
    if (!started.empty() && (next == nullptr || RowsLeft(started.back()) <= RowsLeft(next))) {
      next = started.back();
      started.pop_back();
    }
    if (next == nullptr || RowsLeft(next) > longest) return;
    if (next->ended) continue;
    if (next->state == nullptr) admits = !next->sequence->alone() && Admit(*next);
    if (next->state != nullptr) rows -= AddChunk(*next, plan, rows);
  }
}

// A sequence may be its own victim. Even alone that makes progress: opened again, it shares the
// cached blocks that it had computed a second time.
void Scheduler::ReserveOrPreempt(Slot& slot) {
  while (!slot.ended && !prefixes_.Reserve(*slot.state, slot.sequence->wanted_length())) {
    Preempt(*Victim(/*only_stalled=*/false));
  }
}

bool Scheduler::MakeRoomForAState() {
  const int most = engine_.info().max_sequences;
  const auto has_state = [](const Slot* slot) { return slot->state != nullptr; };
  if (most == 0 || std::ranges::count_if(running_, has_state) < most) return true;
  Slot* victim = Victim(/*only_stalled=*/true);
  if (victim != nullptr) Preempt(*victim);
  return victim != nullptr;
}

bool Scheduler::Admit(Slot& slot) {
  if (!MakeRoomForAState()) return false;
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
    Slot* victim = Victim(/*only_stalled=*/true);
    if (victim == nullptr) {
      slot.state = nullptr;
      return false;
    }
    Preempt(*victim);
  }
  Dequeue(slot);
  running_.insert(std::ranges::upper_bound(running_, &slot, Older()), &slot);
  if (started.ok()) {
    slot.Report().set_cached_tokens(slot.state->length());
  } else {
    slot.state = nullptr;
    slot.Fail(started);
  }
  return true;
}

// The youngest sequence whose client is not reading, or else the youngest.
Slot* Scheduler::Victim(bool only_stalled) const {
  Slot* youngest = nullptr;
  for (Slot* slot : running_ | std::views::reverse) {
    if (slot->ended) continue;
    if (slot->sequence->stalled()) return slot;
    if (youngest == nullptr) youngest = slot;
  }
  return only_stalled ? nullptr : youngest;
}

void Scheduler::Preempt(Slot& slot) {
  ++preemptions_;
  slot.Report().set_dropped(true);
  slot.ended = true;
  Release(slot);
}

int Scheduler::AddChunk(Slot& slot, PassPlan& plan, int most_rows) const {
  if (RowsWanted(slot) <= 0 || slot.planned_in == steps_) return 0;
  // Positions before this one need no logits.
  const int plain_rows = slot.sequence->next_row() - 1 - slot.state->length();
  const bool scores = slot.sequence->next_row() < slot.sequence->tokens().size();
  const int most_logits = std::min(plan.logit_rows_left, scores ? plan.scored_rows_left : 1);
  int rows = std::min({RowsWanted(slot), plan.rows_left, most_rows, plain_rows + most_logits});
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
  Census census = {.steps = steps_,
                   .all = {static_cast<int>(slots_.size()), static_cast<int>(waiting_.size())}};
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
  load_.set_running_sequences(running_.size());
  load_.set_waiting_sequences(waiting_.size());
  load_.set_free_tokens(engine_.free_tokens());
  load_.set_prefix_tokens(prefixes_.tokens());
  load_.set_cache_tokens(info.cache_tokens);
  load_.set_passes(passes_);
  load_.set_preemptions(preemptions_);
}

}  // namespace tandem
