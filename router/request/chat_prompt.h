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

// Renders a conversation with the model's template, and plans how to read the reply. If the request
// `resumes` an output and the template shows the time, it fails unless `chat` has a unix_time.
absl::StatusOr<ChatPrompt> BuildChatPrompt(const v1::Chat& chat, const ServedModel& model,
                                           bool resumes = false);

}  // namespace tandem
