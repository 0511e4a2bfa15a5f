#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "router/generation/served_model.h"
#include "tandem/v1/inference.pb.h"

namespace tandem {

struct ChatPrompt {
  std::vector<TokenId> tokens;
  int64_t unix_time = 0;  // What the template saw.
};

// Renders a conversation with the model's template and tokenizes it.
absl::StatusOr<ChatPrompt> BuildChatPrompt(const v1::Chat& chat, const ServedModel& model);

}  // namespace tandem
