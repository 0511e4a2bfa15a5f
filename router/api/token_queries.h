#pragma once

// The paths that need the tokenizer and no replica.

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "router/api/dialect/dialect.h"
#include "router/api/http/exchange.h"
#include "router/request/inference.h"

namespace tandem {

// Gives the JSON reply to a request. It may be slow.
using TokenQuery = absl::StatusOr<std::string> (*)(const HttpRequest& request,
                                                   const Inference& inference);

// vLLM's /tokenize and /detokenize, and Anthropic's /v1/messages/count_tokens.
absl::StatusOr<std::string> TokenizeQuery(const HttpRequest& request, const Inference& inference);
absl::StatusOr<std::string> DetokenizeQuery(const HttpRequest& request, const Inference& inference);
absl::StatusOr<std::string> CountTokensQuery(const HttpRequest& request,
                                             const Inference& inference);

// Runs a query off the network's threads and sends its reply, for as long as the result is kept.
std::shared_ptr<PendingReply> StartTokenQuery(TokenQuery query, ErrorWriter write_error,
                                              HttpRequest request, Inference& inference,
                                              Exchange& exchange);

}  // namespace tandem
