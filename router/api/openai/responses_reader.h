#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "router/api/dialect/completion_request.h"

namespace tandem {

// The body of /v1/responses, which must hold the whole conversation.
absl::StatusOr<CompletionRequest> ReadResponsesRequest(std::string_view body,
                                                       const RequestDefaults& defaults);

}  // namespace tandem
