#include "worker/ranks/step_relay.h"

#include <chrono>
#include <vector>

#include "absl/status/status_macros.h"
#include "engine/check_step.h"
#include "engine/loaded_model.h"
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
                           .held_rows = range.held_rows()});
  }
  rows.journal_rows.assign(part.journal_rows().begin(), part.journal_rows().end());
  rows.first_record = part.first_record();
}

class GroupStepRelay : public StepRelay {
 public:
  explicit GroupStepRelay(RankGroup& group) : group_(group) {}

  absl::Status Send(const Step& step) override { return group_.SendWork(EncodeStep(step)); }

  absl::Status Abandon(const absl::Status& why) override {
    group_.Fail(why);
    return group_.AwaitEnd();
  }

 private:
  RankGroup& group_;
};

absl::Status RunSteps(Runner& runner, RankGroup& group) {
  for (;;) {
    if (runner.backend().asynchronous() && !group.AwaitWork(kCheckDeviceAfter)) {
      RETURN_IF_ERROR(runner.backend().Synchronize());
    }
    ASSIGN_OR_RETURN(const std::string message, group.ReceiveWork());
    ASSIGN_OR_RETURN(const Step step, DecodeStep(message));
    RETURN_IF_ERROR(CheckStep(step, runner.plan(), runner.model().sizes)).SetPrepend()
        << "the leader's step does not fit this rank: ";
    RETURN_IF_ERROR(step.drafts ? runner.Draft(step, /*jobs=*/{}).status()
                                : runner.Submit(step).status());
    RETURN_IF_ERROR(runner.backend().health());
  }
}

}  // namespace

std::string EncodeStep(const Step& step) {
  v1::RankStep message;
  for (const StepReplay& replay : step.replays) {
    WriteStepPart(replay.copies, replay.rows, *message.add_replays());
  }
  WriteStepPart(step.copies, step.rows, *message.mutable_pass());
  message.mutable_tokens()->Add(step.tokens.begin(), step.tokens.end());
  message.mutable_logit_rows()->Add(step.logit_rows.begin(), step.logit_rows.end());
  message.set_drafts(step.drafts);
  return message.SerializeAsString();
}

absl::StatusOr<Step> DecodeStep(const std::string& message) {
  v1::RankStep parsed;
  if (!parsed.ParseFromString(message)) {
    return absl::InvalidArgumentError("the leader's message is not a step");
  }
  Step step = {.tokens = {parsed.tokens().begin(), parsed.tokens().end()},
               .logit_rows = {parsed.logit_rows().begin(), parsed.logit_rows().end()},
               .drafts = parsed.drafts()};
  for (const v1::RankStep::Part& part : parsed.replays()) {
    StepReplay& replay = step.replays.emplace_back();
    ReadStepPart(part, replay.copies, replay.rows);
  }
  ReadStepPart(parsed.pass(), step.copies, step.rows);
  return step;
}

std::unique_ptr<StepRelay> NewStepRelay(RankGroup& group) {
  return std::make_unique<GroupStepRelay>(group);
}

absl::Status FollowSteps(Runner& runner, RankGroup& group) {
  group.Fail(RunSteps(runner, group));
  return group.AwaitEnd();
}

}  // namespace tandem
