#include "proto/runtime/logging.h"

#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <iostream>
#include <nlohmann/json.hpp>

#include "absl/log/globals.h"
#include "absl/log/log_sink.h"
#include "absl/log/log_sink_registry.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

namespace tandem {
namespace {

std::atomic<bool> as_json = false;

void Write(std::string_view level, std::string_view message, const Json& fields) {
  Json line = {{"time", absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::Now(), absl::UTCTimeZone())},
               {"level", level},
               {"message", message}};
  line.update(fields);
  const std::string text = line.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
  std::fwrite(text.data(), 1, text.size(), stderr);
}

class JsonSink : public absl::LogSink {
 public:
  void Send(const absl::LogEntry& entry) override {
    Write(absl::AsciiStrToLower(absl::LogSeverityName(entry.log_severity())), entry.text_message(),
          Json::object());
  }
};

// Writes one whole line at once, since other processes share standard error.
void WriteText(std::string_view prefix, std::string_view message) {
  const std::string_view erase = isatty(STDERR_FILENO) == 1 ? kEraseLine : "";
  const std::string text = absl::StrCat(erase, prefix, message, "\n");
  std::fwrite(text.data(), 1, text.size(), stderr);
}

class TerminalSink : public absl::LogSink {
 public:
  void Send(const absl::LogEntry& entry) override {
    if (entry.log_severity() >= absl::StderrThreshold()) return;  // Abseil has printed it.
    const std::string time =
        absl::FormatTime("%H:%M:%S ", entry.timestamp(), absl::LocalTimeZone());
    const bool warns = entry.log_severity() == absl::LogSeverity::kWarning;
    WriteText(warns ? time + "warning: " : time, entry.text_message());
  }
};

void Print(std::string_view level, std::string_view prefix, std::string_view message) {
  as_json ? Write(level, message, Json::object()) : WriteText(prefix, message);
}

bool OutputGoesWithLog() {
  struct stat output{};
  struct stat log{};
  return fstat(STDOUT_FILENO, &output) == 0 && fstat(STDERR_FILENO, &log) == 0 &&
         output.st_dev == log.st_dev && output.st_ino == log.st_ino;
}

}  // namespace

void LogAsJson() {
  if (as_json.exchange(true)) return;
  static auto* const kSink = new JsonSink;
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kInfinity);
  absl::AddLogSink(kSink);
}

bool LogsAsJson() { return as_json; }

// Errors keep Abseil's form, which says where in the code they arose.
void ShortenLogsOnTerminal() {
  if (isatty(STDERR_FILENO) != 1) return;
  static auto* const kSink = new TerminalSink;
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kError);
  absl::AddLogSink(kSink);
}

void LogEvent(std::string_view message, const Json& fields) { Write("info", message, fields); }

void PrintNote(std::string_view message) { Print("info", "", message); }
void PrintWarning(std::string_view message) { Print("warning", "warning: ", message); }
void PrintError(std::string_view message) { Print("error", "error: ", message); }

void Announce(std::string_view line) {
  if (as_json && OutputGoesWithLog()) return PrintNote(line);
  std::cout << absl::StrCat(line, "\n") << std::flush;
}

}  // namespace tandem
