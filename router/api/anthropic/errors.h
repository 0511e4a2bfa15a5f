#pragma once

#include "absl/status/status.h"
#include "proto/runtime/files.h"
#include "router/api/http/exchange.h"

namespace tandem {

// Anthropic's error, which is a reply's body or a stream's last event. `status` is HTTP's.
Json AnthropicErrorBody(int status, const absl::Status& error);
HttpReply AnthropicError(int status, const absl::Status& error);

}  // namespace tandem
