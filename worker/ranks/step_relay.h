#pragma once

// Keeps a group's ranks in step. The leader sends each Step as one message, and the other ranks
// give it to their Runners. Adapters and changes of weights go the same way, between steps.

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "engine/engine.h"
#include "worker/ranks/rank_group.h"

namespace tandem {

namespace v1 {
class RankStep;
}

// Gives a serialised RankWork.
std::string EncodeStep(const Step& step);
Step DecodeStep(const v1::RankStep& message);

// For Engine::Lead. `group` must outlive the result.
std::unique_ptr<StepRelay> NewStepRelay(RankGroup& group);

// Runs the leader's steps until the group ends, and returns why it did.
absl::Status FollowSteps(Engine& engine, RankGroup& group);

}  // namespace tandem
