#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "router/api/http/exchange.h"

namespace tandem {

// From a field's name in inference.proto to the name under which an HTTP client sets it.
using FieldNames = std::map<std::string, std::string, std::less<>>;

// InvalidArgument, reading "`field` `problem`".
absl::Status FieldError(std::string_view field, std::string_view problem);

// Replaces the names of inference.proto's fields in an error with those that the client used.
absl::Status RenameFields(const absl::Status& error, const FieldNames& names);

// OpenAI's error body. Its `param` is the field that FieldError or RenameFields named.
HttpReply ErrorReply(const absl::Status& error);
HttpReply ErrorReply(int status, std::string_view message);

}  // namespace tandem
