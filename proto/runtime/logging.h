#pragma once

#include <string_view>

#include "proto/runtime/files.h"

namespace tandem {

// Makes every later log line a JSON object with "time", "level" and "message".
void LogAsJson();
bool LogsAsJson();

// Writes such a line with more fields. No text of a user's belongs among them.
void LogEvent(std::string_view message, const Json& fields);

}  // namespace tandem
