#pragma once

#include <string>
#include <utility>
#include <variant>

#include "absl/status/statusor.h"

namespace tandem {

// XGrammar returns a value or one of several exceptions.
template <typename Value, typename Error>
absl::StatusOr<Value> Unwrap(std::variant<Value, Error> result) {
  if (auto* value = std::get_if<Value>(&result)) return std::move(*value);
  return absl::InvalidArgumentError(std::visit(
      [](const auto& error) { return std::string(error.what()); }, std::get<Error>(result)));
}

}  // namespace tandem
