#pragma once

#include <memory>

#include "router/api/dialect/reply_writer.h"

namespace tandem {

// The reply of /v1/messages.
std::unique_ptr<ReplyWriter> NewMessagesWriter(ReplyContext context);

}  // namespace tandem
