#pragma once

#include "router/api/dialect/completion_request.h"

namespace tandem {

// Reads the fields with which trainers ask for more than tokens: prompt_logprobs, logprobs_mode,
// sampling masks and routed experts. Call it once the request's own log probabilities are known.
void ReadReadouts(const JsonField& settings, const TrainerDefaults& defaults,
                  CompletionRequest& request);

}  // namespace tandem
