#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "router/api/dialect/completion_request.h"

namespace tandem {

// The body of /v1/chat/completions.
absl::StatusOr<CompletionRequest> ReadChatRequest(std::string_view body,
                                                  const RequestDefaults& defaults);

// The body of /v1/completions.
absl::StatusOr<CompletionRequest> ReadTextRequest(std::string_view body,
                                                  const RequestDefaults& defaults);

// The body of vLLM's /inference/v1/generate, which takes and gives token ids.
absl::StatusOr<CompletionRequest> ReadTokensRequest(std::string_view body,
                                                    const RequestDefaults& defaults);

}  // namespace tandem
