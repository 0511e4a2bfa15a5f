#include "proto/runtime/logging.h"

#include <atomic>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "absl/log/globals.h"
#include "absl/log/log_sink.h"
#include "absl/log/log_sink_registry.h"
#include "absl/strings/ascii.h"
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

}  // namespace

void LogAsJson() {
  if (as_json.exchange(true)) return;
  static auto* const kSink = new JsonSink;
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kInfinity);
  absl::AddLogSink(kSink);
}

bool LogsAsJson() { return as_json; }

void LogEvent(std::string_view message, const Json& fields) { Write("info", message, fields); }

}  // namespace tandem
