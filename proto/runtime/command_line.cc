#include "proto/runtime/command_line.h"

#include <algorithm>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "proto/runtime/edit_distance.h"
#include "proto/runtime/logging.h"

namespace tandem {
namespace {

constexpr int kUsageErrorCode = 2;

// It reads the arguments itself, since parsing them has failed.
bool AsksForJsonLogs(const std::vector<std::string>& arguments) {
  const char* variable = std::getenv("TANDEM_LOG_FORMAT");
  std::string_view format = variable != nullptr ? variable : "";
  for (size_t i = 0; i < arguments.size(); ++i) {
    std::string_view argument = arguments[i];
    if (argument == "--log-format" && i + 1 < arguments.size()) format = arguments[i + 1];
    if (absl::ConsumePrefix(&argument, "--log-format=")) format = argument;
  }
  return format == "json";
}

std::string WithoutSeparators(std::string_view name) {
  return absl::AsciiStrToLower(absl::StrReplaceAll(name, {{"-", ""}, {"_", ""}}));
}

}  // namespace

int ReportUsageError(const CommandLine& line, std::string_view message) {
  if (AsksForJsonLogs(line.arguments)) LogAsJson();
  PrintError(absl::StrCat(message, " (see --help)"));
  return kUsageErrorCode;
}

std::string GuessMeant(std::string_view typed, const std::vector<std::string>& known) {
  const std::string letters = WithoutSeparators(typed);
  const size_t most_edits = std::min<size_t>((letters.size() + 1) / 4, 3);
  for (size_t edits = 0; edits <= most_edits; ++edits) {
    for (const std::string& name : known) {
      if (IsWithinEdits(letters, WithoutSeparators(name), edits)) return name;
    }
  }
  // A name that was cut short, as --temp, or drawn out, as --context-length.
  for (const std::string& name : known) {
    const std::string other = WithoutSeparators(name);
    const bool is_long_enough = std::min(letters.size(), other.size()) >= 3;
    if (is_long_enough && (other.starts_with(letters) || letters.starts_with(other))) return name;
  }
  return "";
}

}  // namespace tandem
