#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace tandem {

// A program's arguments, which it may rewrite before they are parsed.
struct CommandLine {
  std::vector<std::string> arguments;  // Without the program's name.
  // Flags that were rewritten, each with the user's spelling, which errors then use.
  std::vector<std::pair<std::string, std::string>> renamed;
  std::vector<std::string> more_flags;  // Those that the rewriting accepts, for suggestions.
};

// Prints what is wrong with `line`, as JSON if it asks for JSON logs, and returns the exit code.
int ReportUsageError(const CommandLine& line, std::string_view message);

// The one of `known` that `typed` most likely stands for, or an empty string.
std::string GuessMeant(std::string_view typed, const std::vector<std::string>& known);

}  // namespace tandem
