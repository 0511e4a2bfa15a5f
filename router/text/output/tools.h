#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/runtime/files.h"

namespace tandem {

// A function that the model may call.
struct Tool {
  std::string name;     // Needs no escape in a JSON string.
  std::string schema;   // The JSON schema of its arguments, which are an object.
  bool strict = false;  // The schema is enforced even if no call is required.
};

// Checks an array of tools in OpenAI's form. Errors name the place, from "tools_json" on.
absl::StatusOr<std::vector<Tool>> ReadTools(const Json& tools);

}  // namespace tandem
