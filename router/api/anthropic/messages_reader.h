#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "router/api/dialect/completion_request.h"

namespace tandem {

// The body of /v1/messages, or of /v1/messages/count_tokens.
absl::StatusOr<CompletionRequest> ReadMessagesRequest(std::string_view body,
                                                      const RequestDefaults& defaults);

}  // namespace tandem
