#pragma once

#include "engine/engine.h"
#include "worker/scheduler/pass_plan.h"
#include "worker/scheduler/prefix_cache.h"

namespace tandem {

// Gives the planned rows to the engine, and each task the place where its logits will be. The
// blocks of prompts enter the prefix cache at once, for the requests that are admitted next.
void QueuePass(const PassPlan& plan, Engine& engine, PrefixCache& prefixes);

}  // namespace tandem
