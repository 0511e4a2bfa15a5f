#include "worker/scheduler/batch_planner.h"

#include <algorithm>
#include <vector>

namespace tandem {
namespace {

// A row of logits is as large as thousands of cached positions, so few are scored in one pass.
constexpr int kMaxScoredRows = 64;

// The most rows that its prompt, or its replay, still needs.
int RowsLeft(const Task* task) {
  return task->state != nullptr ? task->rows_wanted()
                                : static_cast<int>(task->sequence->tokens().size());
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

PassPlan BatchPlanner::Plan(uint64_t step, TimePoint now, int depth) {
  depth_ = depth;
  step_ = step;
  now_ = now;
  admission_.ReserveForRunning(now);
  PassPlan plan = {.rows_left = engine_.max_rows,
                   .logit_rows_left = engine_.max_logit_rows,
                   .scored_rows_left = kMaxScoredRows};
  if (!AddSuspects(plan)) AddOthers(plan);
  // To admit one task, another may have been preempted after it got its rows.
  std::erase_if(plan.chunks, [](const Chunk& chunk) { return chunk.task->ended; });
  return plan;
}

void BatchPlanner::Observe(const PassFacts& pass, Seconds time) {
  row_budget_.Observe(pass.rows, time.count());
  pacer_.Observe(pass.rows - pass.prompt_rows, pass.prompt_rows, time.count());
}

// Gives the pass to one group of suspects, if any can use it. If the worker dies in such a pass,
// its router has fewer to blame.
bool BatchPlanner::AddSuspects(PassPlan& plan) {
  std::vector<Task*> suspects;
  for (Task* task : tasks_.running()) {
    if (!task->sequence->opened_alone()) break;
    if (task->sequence->alone() && task->rows_wanted() > 0) suspects.push_back(task);
  }
  suspects.insert(suspects.end(), tasks_.waiting_suspects().begin(),
                  tasks_.waiting_suspects().end());
  for (Task* task : suspects) {
    const bool same_group =
        task->session == suspects[0]->session &&
        task->sequence->suspect_group() == suspects[0]->sequence->suspect_group();
    if (!same_group || task->ended) continue;
    if (!HasRoom(plan) || (task->state == nullptr && !admission_.Admit(*task, now_))) break;
    AddChunk(*task, plan, plan.rows_left);
  }
  return !plan.chunks.empty();
}

void BatchPlanner::AddOthers(PassPlan& plan) {
  if (paces_prompts_ && tasks_.tenants().shared(now_)) {
    plan.rows_left = std::min(plan.rows_left, row_budget_.rows());
  }
  std::vector<Task*> decoders = tasks_.tenants().OrderDecoders(tasks_.running(), now_);
  const int usual_streams = depth_ > 1 ? ShareOutStreams(decoders) : 0;
  const std::vector<Tenant*> with_prompts = tasks_.tenants().WithPrompts();
  // One key's streams must leave rows for another key to start with.
  const bool keeps_rows = tasks_.tenants().size() > 1 && !with_prompts.empty();
  const int room = std::min(plan.rows_left, plan.logit_rows_left);
  AddDecoders(decoders, plan, keeps_rows ? room - std::max(1, room / 4) : room);

  const int decoding_rows = plan.chunks.size();
  int prompt_rows = depth_ > 1 ? ShareOutPrompts(with_prompts) : plan.rows_left;
  if (paces_prompts_) {
    // In a pipeline, a pass also holds up the streams of the passes behind it.
    const int streams = std::max(decoding_rows, usual_streams);
    prompt_rows = std::min(prompt_rows, pacer_.PromptRows(streams, CountPrompts(with_prompts)));
  }
  const int held_back = std::max(0, plan.rows_left - prompt_rows);
  plan.rows_left -= held_back;
  for (Tenant* tenant : with_prompts) {
    // One that has more streams than rows has had its share.
    if (tenant->decoders_left > 0) {
      tenant->short_of_memory = false;
      continue;
    }
    const bool is_first = plan.chunks.size() == decoding_rows;
    AddPrompts(*tenant, plan);
    if (is_first && plan.chunks.size() > decoding_rows) tenant->last_turn = step_;
  }
  plan.rows_left += held_back;  // For the other decoders, and for drafts.
  if (keeps_rows) AddDecoders(decoders, plan, plan.rows_left);
}

int BatchPlanner::ShareOutStreams(std::vector<Task*>& decoders) const {
  const int streams = std::ranges::count_if(tasks_.running(), &Task::decodes);
  const int share = (streams + depth_ - 1) / depth_;
  for (; std::ssize(decoders) > std::max(share, 1); decoders.pop_back()) {
    --decoders.back()->tenant->decoders_left;
  }
  return share;
}

// The stages stand idle for one chunk's time as a prompt enters and leaves, so a prompt is cut into
// two chunks for each. Chunks get shorter towards its end, where their rows are dearer.
int BatchPlanner::ShareOutPrompts(std::span<Tenant* const> tenants) const {
  const int64_t chunks = 2 * depth_;
  const int64_t enough = chunks * engine_.max_rows;
  int64_t rows = 0;
  for (const Tenant* tenant : tenants) {
    for (const Task* task : tenant->prompts) rows += RowsLeft(task);
    for (auto next = tenant->waiting.begin(); next != tenant->waiting.end() && rows < enough;
         ++next) {
      rows += RowsLeft(*next);
    }
  }
  // Every pass reads all weights, which fewer rows would not repay.
  return std::clamp<int64_t>(rows / chunks, (engine_.max_rows + 3) / 4, engine_.max_rows);
}

void BatchPlanner::AddDecoders(std::span<Task* const> decoders, PassPlan& plan,
                               int most_rows) const {
  for (Task* task : decoders) {
    if (most_rows == 0) return;
    const int added = AddChunk(*task, plan, 1);
    most_rows -= added;
    task->tenant->decoders_left -= added;
  }
}

void BatchPlanner::AddPrompts(Tenant& tenant, PassPlan& plan) {
  const bool admits =
      tasks_.waiting_suspects().empty() && !tasks_.tenants().MustYieldMemory(tenant);
  LetShortPromptsPass(tenant, admits && !tenant.short_of_memory, plan);
  for (Task* task : tenant.prompts) AddChunk(*task, plan, plan.rows_left);
  // A sequence is admitted only when it can start, to find all that those before it have cached.
  while (admits && !tenant.waiting.empty() && HasRoom(plan)) {
    Task& oldest = **tenant.waiting.begin();
    tenant.short_of_memory = !admission_.Admit(oldest, now_);
    if (tenant.short_of_memory) break;
    AddChunk(oldest, plan, plan.rows_left);
  }
}

// Gives up to half of the rows to prompts at most half as long as what is left of the oldest.
// Those of like length keep their order, and so find each other's prefixes. Nothing passes a
// replay, or takes the memory that the oldest waits for.
void BatchPlanner::LetShortPromptsPass(Tenant& tenant, bool admits, PassPlan& plan) {
  std::vector<Task*> started = tenant.prompts;
  std::erase_if(started, [](const Task* task) { return task->ended; });
  if (started.empty() && tenant.waiting.empty()) return;
  const Task* oldest = started.empty() ? *tenant.waiting.begin() : started.front();
  if (oldest->sequence->is_replay()) return;
  const int longest = RowsLeft(oldest) / 2;
  std::ranges::sort(started, std::greater(), RowsLeft);
  for (int rows = plan.rows_left / 2; rows > 0 && HasRoom(plan);) {
    Task* next = admits && !tenant.waiting.empty() ? *tenant.waiting_by_length.begin() : nullptr;
    if (!started.empty() && (next == nullptr || RowsLeft(started.back()) <= RowsLeft(next))) {
      next = started.back();
      started.pop_back();
    }
    if (next == nullptr || RowsLeft(next) > longest) return;
    if (next->ended) continue;
    if (next->state == nullptr) admits = admission_.Admit(*next, now_);
    if (next->state != nullptr) rows -= AddChunk(*next, plan, rows);
  }
}

int BatchPlanner::AddChunk(Task& task, PassPlan& plan, int most_rows) const {
  if (task.rows_wanted() <= 0 || task.planned_in == step_) return 0;
  // So many of the next positions need no logits.
  const int plain_rows = task.sequence->next_planned_row() - 1 - task.state->length();
  const bool scores = task.sequence->next_planned_row() < task.sequence->tokens().size();
  const int most_logits = std::min(plan.logit_rows_left, scores ? plan.scored_rows_left : 1);
  int rows = std::min({task.rows_wanted(), plan.rows_left, most_rows, plain_rows + most_logits});
  if (task.shared_prefix > 0 && task.shared_prefix >= task.state->length()) {
    rows = std::min(rows, task.shared_prefix + 1 - task.state->length());
  }
  if (rows == 0) return 0;
  task.planned_in = step_;
  const int logit_rows = std::max(0, rows - plain_rows);
  plan.chunks.push_back({&task, rows, logit_rows});
  plan.rows_left -= rows;
  plan.logit_rows_left -= logit_rows;
  if (scores) plan.scored_rows_left -= logit_rows;
  return rows;
}

}  // namespace tandem
