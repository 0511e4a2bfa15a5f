#include "worker/scheduler/pass_queue.h"

#include <utility>

namespace tandem {
namespace {

// Neighbouring chunks of one row share a group.
RowGroup& GroupFor(const Chunk& chunk, StackedStep& step) {
  const bool one_row = chunk.rows == 1 && chunk.draft.empty();
  const RowState row_state = one_row ? RowState::kPerSequence : RowState::kShared;
  if (!one_row || step.groups.empty() || step.groups.back().row_state != row_state) {
    step.groups.push_back({row_state});
  }
  return step.groups.back();
}

StackedStep StackChunks(const PassPlan& plan) {
  StackedStep step;
  int rows = 0;
  for (const Chunk& chunk : plan.chunks) {
    const Task& task = *chunk.task;
    const std::span<const TokenId> known = task.sequence->tokens();
    const int start = task.state->length();
    const int end = start + chunk.rows;
    const int drafted = chunk.draft.size();
    RowGroup& group = GroupFor(chunk, step);
    group.states.push_back(task.state.get());
    if (task.sequence->expects_winner()) {
      group.tokens.push_back(WinnerOf(task.last_job));
    } else {
      group.tokens.insert(group.tokens.end(), known.begin() + start, known.begin() + end);
    }
    group.tokens.insert(group.tokens.end(), chunk.draft.begin(), chunk.draft.end());
    group.tentative_rows = drafted;
    group.mid_prompt = chunk.rows > 1 && end < known.size() && end != task.shared_prefix + 1;
    step.shows_experts |= task.sequence->expert_log() != nullptr;
    rows += chunk.rows + drafted;
    for (int row = rows - chunk.logit_rows - drafted; row < rows; ++row) {
      step.logit_rows.push_back(row);
    }
  }
  return step;
}

// Gives the sequences that want them the experts of their rows. This waits for the pass. `starts`
// has each chunk's first position.
void RecordExperts(const PassPlan& plan, std::span<const int> starts, Tensor experts,
                   Backend& backend) {
  const absl::StatusOr<std::vector<float>> ids = backend.Download(experts);
  size_t first = 0;
  for (size_t i = 0; i < plan.chunks.size(); ++i) {
    const Chunk& chunk = plan.chunks[i];
    const size_t count = (chunk.rows + chunk.draft.size()) * experts.columns;
    if (!ids.ok()) {
      chunk.task->Fail(ids.status());
    } else if (ExpertLog* log = chunk.task->sequence->expert_log()) {
      log->Record(starts[i], std::span(*ids).subspan(first, count));
    }
    first += count;
  }
}

}  // namespace

void PassQueue::Start(PassPlan plan, PassFacts facts) {
  std::vector<int> starts;
  starts.reserve(plan.chunks.size());
  for (const Chunk& chunk : plan.chunks) starts.push_back(chunk.task->state->length());
  if (const absl::Status started = engine_.Start(StackChunks(plan)); !started.ok()) {
    for (const Chunk& chunk : plan.chunks) chunk.task->Fail(started);
    return;
  }
  for (const Chunk& chunk : plan.chunks) {
    Task& task = *chunk.task;
    Sequence& sequence = *task.sequence;
    ++task.passes_in_flight;
    task.awaits_logits = chunk.logit_rows > 0;
    task.awaits_commit = !chunk.draft.empty();
    sequence.Verify(chunk.draft);
    if (chunk.rows > 1 || sequence.IsPromptRow(task.state->length() - 1)) {
      task.bookmark =
          prefixes_.Insert(sequence.cache_scope(), sequence.tokens(), *task.state, task.bookmark);
    }
  }
  facts.follows_prompt = !empty() && passes_.back().facts.prompt_rows > 0;
  passes_.push_back({std::move(plan), facts, std::move(starts)});
}

PassFacts PassQueue::Finish() {
  const InFlight pass = std::move(passes_.front());
  passes_.pop_front();
  const absl::StatusOr<StepOutputs> outputs = engine_.Finish();
  if (!outputs.ok()) {
    prefixes_.Clear();  // It has blocks that were never computed.
  } else if (outputs->experts.columns > 0) {
    RecordExperts(pass.plan, pass.starts, outputs->experts, engine_.backend());
  }
  int first_row = 0;
  for (const Chunk& chunk : pass.plan.chunks) {
    Task& task = *chunk.task;
    --task.passes_in_flight;
    if (!outputs.ok()) {
      task.state = nullptr;
      task.Fail(outputs.status());
    } else if (chunk.logit_rows > 0) {
      task.awaits_logits = false;
      task.logits = outputs->logits.Rows(first_row, chunk.logit_rows + chunk.draft.size());
      first_row += task.logits.rows;
    }
  }
  return pass.facts;
}

}  // namespace tandem
