#pragma once

#include "absl/status/status.h"
#include "router/api/http/exchange.h"

namespace tandem {

// OpenAI's error body. `status` is HTTP's.
HttpReply OpenAiError(int status, const absl::Status& error);

}  // namespace tandem
