#pragma once

#include <string_view>

#include "proto/runtime/files.h"

namespace tandem {

// Takes a terminal's cursor to the start of its line, and erases any progress bar there.
inline constexpr std::string_view kEraseLine = "\r\033[K";

// Makes every later log line a JSON object with "time", "level" and "message".
void LogAsJson();
bool LogsAsJson();
// If standard error is a terminal, makes every later log line short: the time and the message.
void ShortenLogsOnTerminal();

// Writes a JSON log line with more fields. They must hold no text that came from a user.
void LogEvent(std::string_view message, const Json& fields);

// These tell the person who runs the program, on standard error. In a JSON log they are JSON too.
void PrintNote(std::string_view message);
void PrintWarning(std::string_view message);
void PrintError(std::string_view message);

// Prints a line that scripts and `tandem serve` wait for, such as "listening on HOST:PORT", on
// standard output. Where a JSON log goes to that same file, it is a line of the log instead.
void Announce(std::string_view line);

}  // namespace tandem
