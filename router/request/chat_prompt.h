#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "router/request/served_model.h"
#include "router/text/output/output_format.h"
#include "tandem/v1/inference.pb.h"

namespace tandem {

struct ChatPrompt {
  MarkedText text;
  int64_t unix_time = 0;  // What the template saw.
  OutputPlan output;
};

// What else in a request bears on its chat.
struct ChatContext {
  // It resumes an output. If the template shows the time, the chat then needs a unix_time.
  bool resumes = false;
  bool wants_json = false;  // It has a JSON schema for the answer.
};

// Renders a conversation with the model's template, and plans how to read the reply.
absl::StatusOr<ChatPrompt> BuildChatPrompt(const v1::Chat& chat, const ServedModel& model,
                                           ChatContext context = {});

}  // namespace tandem
