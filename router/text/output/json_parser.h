#pragma once

#include <memory>
#include <span>
#include <string_view>

#include "router/text/output/tool_format.h"

namespace tandem {

// No marker repeats its first byte, so a failed match never hides the start of another.
struct JsonCallSyntax {
  std::string_view open;
  std::string_view close;  // Empty if the call ends with its object or its list.
  bool bare = false;       // `open` is optional at the answer's start and after a call.
  bool lists = false;      // The markers may hold a JSON array of calls.
  bool ids = false;        // A call may have an "id", which is dropped.
};

// Reads calls that are each one JSON object with the function's name and its arguments.
std::unique_ptr<CallParser> NewJsonCallParser(JsonCallSyntax syntax, std::span<const Tool> tools,
                                              bool single_call);

}  // namespace tandem
