#pragma once

#include <memory>

#include "router/api/dialect/reply_writer.h"

namespace tandem {

// The reply of /v1/responses.
std::unique_ptr<ReplyWriter> NewResponsesWriter(ReplyContext context);

}  // namespace tandem
