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
  // Ranks use the same pages for the same rows, so the one with the least memory decides.
  ASSIGN_OR_RETURN(const std::vector<uint64_t> free_bytes, ranks->Exchange(backend->FreeMemory()));
  ASSIGN_OR_RETURN(MemoryPlan plan,
                   MemoryPlan::Make(model->sizes, limits, std::ranges::min(free_bytes)));
  plan.info.architecture = model->architecture;
  ASSIGN_OR_RETURN(plan.info.experts, FindExpertLayout(*model));
  ASSIGN_OR_RETURN(std::unique_ptr<Runner> runner,
                   Runner::Create(std::move(backend), std::move(ranks), std::move(model), plan));
  std::unique_ptr<Engine> engine(new Engine(plan, std::move(runner)));
  if (const size_t columns = plan.info.experts.columns(); columns > 0) {
    ASSIGN_OR_RETURN(engine->experts_,
                     engine->backend().Allocate(sizeof(float) * plan.info.max_rows * columns));
  }
  return engine;
}

Engine::Engine(const MemoryPlan& plan, std::unique_ptr<Runner> runner)
    : runner_(std::move(runner)), cache_(plan, runner_->model().sizes.cache) {}

absl::StatusOr<StepOutputs> Engine::Forward(const StackedStep& step) {
  for (const RowGroup& group : step.groups) {
    for (const SequenceState* state : group.states) {
      RETURN_IF_ERROR(runner_->CheckAdapter(state->adapter()));
    }
  }
  ASSIGN_OR_RETURN(const Step placed, cache_.PlanForward(step, draws_));
  RETURN_IF_ERROR(Relay(placed));
  const Tensor experts = step.shows_experts && experts_ != nullptr
                             ? experts_->View(placed.tokens.size(), info().experts.columns())
                             : Tensor();
  const absl::StatusOr<Tensor> logits = runner_->Submit(placed, experts);
  if (!logits.ok()) return Abandon(logits.status());
  return StepOutputs{*logits, experts};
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
  StackedStep blocks;
  std::vector<RowJob> jobs;
  for (const DraftRequest& request : requests) {
    blocks.groups.push_back({RowState::kShared, {request.state}, drafter->Block(request.anchor)});
    jobs.push_back(request.job);
  }
  ASSIGN_OR_RETURN(const Step placed, cache_.PlanDraft(blocks));
  RETURN_IF_ERROR(Relay(placed));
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
