#pragma once

#include <memory>

#include "router/api/dialect/dialect.h"
#include "router/api/http/exchange.h"
#include "router/request/inference.h"

namespace tandem {

// Reads a request to generate, runs its choices and sends the reply, for as long as the result is
// kept.
std::shared_ptr<PendingReply> StartCompletion(const Dialect& dialect, HttpRequest request,
                                              Inference& inference, Exchange& exchange);

}  // namespace tandem
