#pragma once

#include <memory>

#include "router/api/http/exchange.h"
#include "router/api/openai/request_reader.h"
#include "router/request/inference.h"

namespace tandem {

// Reads a request to generate, runs its choices and sends the reply, for as long as the result is
// kept.
std::shared_ptr<PendingReply> StartCompletion(CompletionKind kind, HttpRequest request,
                                              Inference& inference, Exchange& exchange);

}  // namespace tandem
