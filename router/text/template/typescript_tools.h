#pragma once

#include <optional>
#include <string>

#include "proto/runtime/files.h"

namespace tandem {

// Declares `tools` as TypeScript types. Kimi K2.5 and its successors were trained on that, and
// their tokenizer's own code gives it to the template. Nothing if a schema has no such form, in
// which case the template shows all the tools as JSON.
std::optional<std::string> ToolsAsTypeScript(const Json& tools);

}  // namespace tandem
