#include "engine/engine.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "engine/dry_run.h"
#include "engine/loaded_model.h"

namespace tandem {

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(std::shared_ptr<Backend> backend,
                                                       std::shared_ptr<Communicator> ranks,
                                                       std::shared_ptr<const LoadedModel> model,
                                                       const EngineLimits& limits) {
  ASSIGN_OR_RETURN(const std::vector<uint64_t> free_bytes,
                   ranks->Exchange(backend->FreeMemory() / limits.memory_sharers));
  std::vector<StageRoom> rooms;
  for (const StageShare& share : model->stages) rooms.push_back({&share.sizes, SIZE_MAX});
  for (int rank = 0; rank < std::ssize(free_bytes); ++rank) {
    size_t& least = rooms[StageOfRank(rank, ranks->size(), ranks->stages())].free_bytes;
    least = std::min<size_t>(least, free_bytes[rank]);
  }
  ASSIGN_OR_RETURN(std::vector<MemoryPlan> plans, MemoryPlan::Make(rooms, limits));
  MemoryPlan& plan = plans[ranks->stage()];
  plan.info.architecture = model->architecture;
  ASSIGN_OR_RETURN(plan.info.experts, FindExpertLayout(*model));
  ASSIGN_OR_RETURN(std::unique_ptr<Runner> runner,
                   Runner::Create(std::move(backend), std::move(ranks), std::move(model), plan));
  return std::unique_ptr<Engine>(new Engine(plan, std::move(runner)));
}

Engine::Engine(const MemoryPlan& plan, std::unique_ptr<Runner> runner)
    : runner_(std::move(runner)), cache_(plan, runner_->model().sizes.cache) {}

absl::StatusOr<StepOutputs> Engine::Forward(const StackedStep& step) {
  RETURN_IF_ERROR(CheckNoneInFlight());
  RETURN_IF_ERROR(Start(step));
  return Finish();
}

absl::Status Engine::Start(const StackedStep& step) {
  for (const RowGroup& group : step.groups) {
    for (const SequenceState* state : group.states) {
      RETURN_IF_ERROR(runner_->CheckAdapter(state->adapter()));
    }
  }
  // The winners lie in the last stage, and the first would need them.
  ASSIGN_OR_RETURN(Step placed, cache_.PlanForward(step, info().stages == 1 ? draws_ : 0));
  RETURN_IF_ERROR(Relay(placed));
  in_flight_.push_back(std::move(placed));
  return absl::OkStatus();
}

absl::StatusOr<StepOutputs> Engine::Finish() {
  if (in_flight_.empty()) return absl::FailedPreconditionError("no pass is in flight");
  const Step step = std::move(in_flight_.front());
  in_flight_.pop_front();
  RETURN_IF_ERROR(FlushRelay());
  absl::StatusOr<StepOutputs> outputs = runner_->Submit(step);
  if (!outputs.ok()) return Abandon(outputs.status());
  return outputs;
}

absl::Status Engine::CheckNoneInFlight() const {
  if (in_flight_.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError("the passes in flight must be finished first");
}

PendingRows Engine::StartLogits(std::span<const Tensor> rows, std::span<const RowJob> jobs) {
  draws_ = jobs.size();
  return runner_->StartLogits(rows, jobs);
}

absl::StatusOr<std::vector<DraftBlock>> Engine::Draft(std::span<const DraftRequest> requests) {
  const EngineDrafter* drafter = runner_->model().drafter.get();
  if (drafter == nullptr) return absl::InvalidArgumentError("the engine has no drafter");
  if (requests.size() > info().max_drafts()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "cannot draft for ", requests.size(), " sequences; at most ", info().max_drafts(), " fit"));
  }
  RETURN_IF_ERROR(CheckNoneInFlight());
  StackedStep blocks;
  std::vector<RowJob> jobs;
  for (const DraftRequest& request : requests) {
    blocks.groups.push_back({RowState::kShared, {request.state}, drafter->Block(request.anchor)});
    jobs.push_back(request.job);
  }
  ASSIGN_OR_RETURN(const Step placed, cache_.PlanDraft(blocks));
  RETURN_IF_ERROR(Relay(placed));
  RETURN_IF_ERROR(FlushRelay());
  absl::StatusOr<std::vector<DraftBlock>> drafts = runner_->Draft(placed, jobs);
  if (!drafts.ok()) return Abandon(drafts.status());
  return drafts;
}

absl::StatusOr<std::vector<float>> Engine::ForwardToken(TokenId token, int position,
                                                        SequenceState& state) {
  if (position != state.length()) {
    return absl::InvalidArgumentError(
        absl::StrCat("position is ", position, "; the sequence has ", state.length(), " tokens"));
  }
  const StackedStep step = {.groups = {{RowState::kPerSequence, {&state}, {token}}},
                            .logit_rows = {0}};
  ASSIGN_OR_RETURN(const StepOutputs outputs, Forward(step));
  return backend().Download(outputs.logits);
}

absl::StatusOr<AdapterId> Engine::LoadAdapter(const LoraAdapter& adapter) {
  RETURN_IF_ERROR(CheckNoneInFlight());
  if (relay_) {
    RETURN_IF_ERROR(relay_->LoadAdapter(adapter));
  }
  const AdapterId id = ++last_adapter_;
  absl::Status status = runner_->ranks()->Agree(runner_->AddAdapter(id, adapter));
  if (status.ok()) return id;
  runner_->RemoveAdapter(id);
  return status;
}

absl::Status Engine::UnloadAdapter(AdapterId id) {
  RETURN_IF_ERROR(runner_->CheckAdapter(id));
  runner_->RemoveAdapter(id);
  return relay_ ? relay_->UnloadAdapter(id) : absl::OkStatus();
}

}  // namespace tandem
