#pragma once

#include <memory>

#include "router/api/http/exchange.h"
#include "router/request/inference.h"

namespace tandem {

// Answers one request through `exchange`: at once, or later for as long as the result is kept.
// The result must be destroyed before `exchange`, and not while a task of its mailbox runs.
std::shared_ptr<PendingReply> HandleRequest(HttpRequest request, Inference& inference,
                                            Exchange& exchange);

}  // namespace tandem
