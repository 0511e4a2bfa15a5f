#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace tandem {

// From a field's name in inference.proto to the name under which an HTTP client sets it. A key with
// an index, such as "messages[2]", also stands for the start of a longer path.
using FieldNames = std::map<std::string, std::string, std::less<>>;

// InvalidArgument, reading "`field` `problem`".
absl::Status FieldError(std::string_view field, std::string_view problem);

// Replaces the names of inference.proto's fields in an error with those that the client used.
absl::Status RenameFields(const absl::Status& error, const FieldNames& names);

// The field that FieldError or RenameFields named.
std::optional<std::string> FieldOf(const absl::Status& error);

// Whether the request does not fit the context.
bool IsContextOverflow(const absl::Status& error);

// The error's message. That of an overflow begins with the words by which clients recognise one.
std::string MessageForClient(const absl::Status& error);

}  // namespace tandem
