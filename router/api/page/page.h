#pragma once

#include <optional>

#include "router/api/http/exchange.h"
#include "router/request/inference.h"

namespace tandem {

// Answers a GET of the page at /, of its files under /page/, or of the /status that it plots, and
// returns nothing for any other request. The files are the same on every server, so they need no
// API key. /status does, and is left to the caller to refuse.
std::optional<HttpReply> AnswerPage(const HttpRequest& request, const Inference& inference);

}  // namespace tandem
