#include "worker/ranks/step_relay.h"

#include <chrono>
#include <deque>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "engine/adapters/lora_adapter.h"
#include "engine/check_step.h"
#include "engine/loaded_model.h"
#include "proto/model_files/model_identity.h"
#include "tandem/v1/ranks.pb.h"

namespace tandem {
namespace {

// A follower reads no results, so only a wait shows it that its device has failed. The other ranks
// would then hang in that pass, and no next step would come. It waits for its device once no step
// has come for this long: sooner, and the device would idle while the next step is queued.
constexpr std::chrono::milliseconds kCheckDeviceAfter(50);

void WriteStepPart(const std::vector<SlotCopy>& copies, const StepRows& rows,
                   v1::RankStep::Part& part) {
  for (const auto [from, to] : copies) {
    v1::RankStep::Copy& copy = *part.add_copies();
    copy.set_from(from);
    copy.set_to(to);
  }
  for (const StepRange& range : rows.ranges) {
    v1::RankStep::Range& written = *part.add_ranges();
    written.set_rows(range.rows);
    written.set_first_position(range.first_position);
    written.mutable_pages()->Add(range.pages.begin(), range.pages.end());
    written.set_slot(range.slot);
    written.set_held_rows(range.held_rows);
    written.set_adapter(range.adapter);
  }
  part.mutable_journal_rows()->Add(rows.journal_rows.begin(), rows.journal_rows.end());
  part.set_first_record(rows.first_record);
}

void ReadStepPart(const v1::RankStep::Part& part, std::vector<SlotCopy>& copies, StepRows& rows) {
  for (const v1::RankStep::Copy& copy : part.copies()) copies.push_back({copy.from(), copy.to()});
  for (const v1::RankStep::Range& range : part.ranges()) {
    rows.ranges.push_back({.rows = range.rows(),
                           .first_position = range.first_position(),
                           .pages = {range.pages().begin(), range.pages().end()},
                           .slot = range.slot(),
                           .held_rows = range.held_rows(),
                           .adapter = range.adapter()});
  }
  rows.journal_rows.assign(part.journal_rows().begin(), part.journal_rows().end());
  rows.first_record = part.first_record();
}

class GroupStepRelay : public StepRelay {
 public:
  explicit GroupStepRelay(RankGroup& group) : group_(group) {}

  absl::Status Send(const Step& step) override {
    ASSIGN_OR_RETURN(const uint64_t number, group_.PostWork(EncodeStep(step)));
    unflushed_.push_back(number);
    return absl::OkStatus();
  }

  absl::Status Flush() override {
    const uint64_t number = unflushed_.front();
    unflushed_.pop_front();
    return group_.AwaitSent(number);
  }

  // Module by module, since a message's size is limited.
  absl::Status LoadAdapter(const LoraAdapter& adapter) override {
    CHECK(!adapter.modules.empty());
    for (const LoraModule& module : adapter.modules) {
      v1::RankWork work;
      v1::RankWork::AdapterModule& written = *work.mutable_adapter_module();
      written.set_name(module.name);
      written.set_rank(module.rank);
      written.set_scale(module.scale);
      written.mutable_a()->Add(module.a.begin(), module.a.end());
      written.mutable_b()->Add(module.b.begin(), module.b.end());
      written.set_last(&module == &adapter.modules.back());
      RETURN_IF_ERROR(group_.SendWork(work.SerializeAsString()));
    }
    return absl::OkStatus();
  }

  absl::Status UnloadAdapter(AdapterId id) override {
    v1::RankWork work;
    work.set_unload_adapter(id);
    return group_.PostWork(work.SerializeAsString()).status();  // Passes may be in flight.
  }

  absl::Status ReplaceWeights(const std::filesystem::path& folder) override {
    v1::RankWork work;
    work.set_replace_weights(folder.string());
    return group_.SendWork(work.SerializeAsString());
  }

  absl::Status Abandon(const absl::Status& why) override {
    group_.Fail(why);
    return group_.AwaitEnd();
  }

  uint64_t progress() const override { return group_.progress(); }

 private:
  RankGroup& group_;
  std::deque<uint64_t> unflushed_;  // The numbers of steps.
};

absl::Status UnknownWork() {
  return absl::InvalidArgumentError("the leader's message is not a step");
}

// A refusal to load is no failure here: all ranks have agreed on it, and the leader reports it.
class StepFollower {
 public:
  StepFollower(Engine& engine, RankGroup& group) : engine_(engine), group_(group) {}

  absl::Status Run() {
    Backend& backend = engine_.backend();
    for (;;) {
      if (backend.asynchronous() && !group_.AwaitWork(kCheckDeviceAfter)) {
        RETURN_IF_ERROR(backend.Synchronize());
      }
      ASSIGN_OR_RETURN(const std::string message, group_.ReceiveWork());
      v1::RankWork work;
      RETURN_IF_ERROR(work.ParseFromString(message) ? Do(work) : UnknownWork());
      RETURN_IF_ERROR(backend.health());
    }
  }

 private:
  absl::Status Do(const v1::RankWork& work) {
    if (work.has_step()) return RunStep(DecodeStep(work.step()));
    if (work.has_adapter_module()) return AddModule(work.adapter_module());
    if (work.has_unload_adapter()) return engine_.UnloadAdapter(work.unload_adapter());
    if (!work.has_replace_weights()) return UnknownWork();
    ReplaceWeights(work.replace_weights());
    return absl::OkStatus();
  }

  absl::Status RunStep(const Step& step) {
    Runner& runner = engine_.runner();
    RETURN_IF_ERROR(CheckStep(step, runner.plan(), runner.model().sizes)).SetPrepend()
        << "the leader's step does not fit this rank: ";
    if (step.drafts) return runner.Draft(step, /*jobs=*/{}).status();
    for (const StepRange& range : step.rows.ranges) {
      RETURN_IF_ERROR(runner.CheckAdapter(range.adapter));
    }
    return runner.Submit(step).status();
  }

  absl::Status AddModule(const v1::RankWork::AdapterModule& module) {
    if (module.rank() < 1 || module.rank() > LoraAdapter::kMaxRank) return UnknownWork();
    arriving_.modules.push_back({.name = module.name(),
                                 .rank = module.rank(),
                                 .scale = module.scale(),
                                 .a = {module.a().begin(), module.a().end()},
                                 .b = {module.b().begin(), module.b().end()}});
    if (module.last()) engine_.LoadAdapter(std::exchange(arriving_, {})).IgnoreError();
    return absl::OkStatus();
  }

  void ReplaceWeights(const std::filesystem::path& folder) {
    const std::string stamp = CheckpointStamp(folder);
    const auto weights_hash = [&]() -> absl::StatusOr<std::string> {
      ASSIGN_OR_RETURN(const ModelIdentity identity, ModelIdentity::Of(folder));
      if (CheckpointStamp(folder) == stamp) return identity.weights;
      return absl::AbortedError("the files in " + folder.string() + " changed while loading");
    };
    engine_.ReplaceWeights(folder, weights_hash).IgnoreError();
  }

  Engine& engine_;
  RankGroup& group_;
  LoraAdapter arriving_;
};

}  // namespace

std::string EncodeStep(const Step& step) {
  v1::RankWork work;
  v1::RankStep& message = *work.mutable_step();
  for (const StepReplay& replay : step.replays) {
    WriteStepPart(replay.copies, replay.rows, *message.add_replays());
  }
  WriteStepPart(step.copies, step.rows, *message.mutable_pass());
  message.mutable_tokens()->Add(step.tokens.begin(), step.tokens.end());
  message.mutable_logit_rows()->Add(step.logit_rows.begin(), step.logit_rows.end());
  message.set_drafts(step.drafts);
  message.set_shows_experts(step.shows_experts);
  return work.SerializeAsString();
}

Step DecodeStep(const v1::RankStep& message) {
  Step step = {.tokens = {message.tokens().begin(), message.tokens().end()},
               .logit_rows = {message.logit_rows().begin(), message.logit_rows().end()},
               .drafts = message.drafts(),
               .shows_experts = message.shows_experts()};
  for (const v1::RankStep::Part& part : message.replays()) {
    StepReplay& replay = step.replays.emplace_back();
    ReadStepPart(part, replay.copies, replay.rows);
  }
  ReadStepPart(message.pass(), step.copies, step.rows);
  return step;
}

std::unique_ptr<StepRelay> NewStepRelay(RankGroup& group) {
  return std::make_unique<GroupStepRelay>(group);
}

absl::Status FollowSteps(Engine& engine, RankGroup& group) {
  group.Fail(StepFollower(engine, group).Run());
  return group.AwaitEnd();
}

}  // namespace tandem
