#pragma once

#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "router/api/dialect/completion_request.h"
#include "router/api/dialect/reply_writer.h"
#include "router/api/http/exchange.h"
#include "router/api/http/status_code.h"

namespace tandem {

// Writes an error's body. `status` is HTTP's.
using ErrorWriter = HttpReply (*)(int status, const absl::Status& error);

// One API's spelling of a request to generate, of its reply and of its errors. All that lies
// between the reader and the writer is the same for every dialect.
struct Dialect {
  HttpReply ErrorReply(const absl::Status& error) const {
    return write_error(HttpStatusOf(error), error);
  }

  absl::StatusOr<CompletionRequest> (*read)(std::string_view body, const RequestDefaults& defaults);
  std::unique_ptr<ReplyWriter> (*new_writer)(ReplyContext context);
  ErrorWriter write_error;
};

}  // namespace tandem
