#pragma once

#include <memory>

#include "router/api/dialect/reply_writer.h"

namespace tandem {

// The reply of /v1/chat/completions.
std::unique_ptr<ReplyWriter> NewChatWriter(ReplyContext context);

// The reply of /v1/completions.
std::unique_ptr<ReplyWriter> NewTextWriter(ReplyContext context);

// The reply of /inference/v1/generate.
std::unique_ptr<ReplyWriter> NewTokensWriter(ReplyContext context);

}  // namespace tandem
