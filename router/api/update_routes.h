#pragma once

// The paths that change what is served, in the forms that vLLM and SGLang gave them.

#include <memory>
#include <string_view>

#include "router/api/http/exchange.h"
#include "router/request/inference.h"

namespace tandem {

// Each takes a POST.
bool IsUpdatePath(std::string_view path);

// Starts the change, and sends its reply for as long as the result is kept. The change itself goes
// on without it.
std::shared_ptr<PendingReply> StartUpdate(const HttpRequest& request, Inference& inference,
                                          Exchange& exchange);

}  // namespace tandem
