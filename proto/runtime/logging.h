#pragma once

#include <string_view>

#include "proto/runtime/files.h"

namespace tandem {

// Makes every later log line a JSON object with "time", "level" and "message".
void LogAsJson();
bool LogsAsJson();

// Writes a JSON log line with more fields. They must hold no text that came from a user.
void LogEvent(std::string_view message, const Json& fields);

}  // namespace tandem
