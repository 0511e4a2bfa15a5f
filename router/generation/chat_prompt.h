#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "router/generation/served_model.h"
#include "router/text/output/output_format.h"
#include "tandem/v1/inference.pb.h"

namespace tandem {

struct ChatPrompt {
  std::vector<TokenId> tokens;
  int64_t unix_time = 0;  // What the template saw.
  OutputPlan output;
};

// Renders a conversation with the model's template, tokenizes it, and plans how to read the reply.
absl::StatusOr<ChatPrompt> BuildChatPrompt(const v1::Chat& chat, const ServedModel& model);

}  // namespace tandem
