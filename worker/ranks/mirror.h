#pragma once

// Keeps the engines of a group's ranks in step. An engine's choices depend on the calls that it has
// had and nothing else, so the other ranks repeat the leader's calls, whatever the architecture.

#include <memory>

#include "absl/status/status.h"
#include "engine/engine.h"
#include "worker/ranks/rank_group.h"

namespace tandem {

// The first rank's engine, with every call passed on. `group` must outlive it.
std::unique_ptr<Engine> Lead(std::unique_ptr<Engine> engine, RankGroup& group);

// Repeats the leader's calls until the group ends, and returns why it did.
absl::Status Follow(Engine& engine, RankGroup& group);

}  // namespace tandem
