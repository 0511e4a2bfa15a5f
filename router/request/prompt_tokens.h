#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "router/request/served_model.h"
#include "router/text/marked_text.h"
#include "tandem/v1/inference.pb.h"

namespace tandem {

// The tokens of a request's prompt, after add_special_tokens and truncate_prompt_tokens. `chat` is
// the rendered conversation, if the request has one. Fails if they do not fit `context_length`,
// unless that is 0 for unknown. The work is bounded by the context, however long the text is.
absl::StatusOr<std::vector<TokenId>> PromptTokens(const v1::GenerateRequest& request,
                                                  const MarkedText& chat, const ServedModel& model,
                                                  uint32_t context_length);

}  // namespace tandem
