#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/runtime/files.h"

namespace tandem {

struct NumberedLine {
  size_t number = 0;  // From 1.
  std::string text;
};

// The lines of a file or pipe that are not blank. "-" is standard input.
absl::StatusOr<std::vector<NumberedLine>> ReadJsonLines(const std::string& path);

// JSON on one line. Bytes that are not UTF-8 become U+FFFD.
std::string OneLine(const Json& json);

// The member of that name, or null if `json` is no object or has none.
const Json& MemberOf(const Json& json, std::string_view name);

}  // namespace tandem
