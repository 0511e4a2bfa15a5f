#pragma once

// Keeps a group's ranks in step. The leader sends each Step as one message, and the other ranks
// give it to their Runners.

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "engine/engine.h"
#include "worker/ranks/rank_group.h"

namespace tandem {

std::string EncodeStep(const Step& step);
absl::StatusOr<Step> DecodeStep(const std::string& message);

// For Engine::Lead. `group` must outlive the result.
std::unique_ptr<StepRelay> NewStepRelay(RankGroup& group);

// Runs the leader's steps until the group ends, and returns why it did.
absl::Status FollowSteps(Runner& runner, RankGroup& group);

}  // namespace tandem
