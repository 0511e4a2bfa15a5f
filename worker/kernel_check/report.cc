#include "worker/kernel_check/report.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/str_format.h"

namespace tandem {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(KernelVerdict, experimental, failure)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(KernelTiming, operation, rows, kernel, microseconds)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(KernelReport, platform, verdicts, timings)

namespace {

using TimingsByCase = std::map<std::pair<std::string, int>, std::vector<KernelTiming>>;

// For each operation and number of rows, the kernels that passed, the fastest first.
TimingsByCase SortTimings(const KernelReport& report) {
  TimingsByCase cases;
  for (const KernelTiming& timing : report.timings) {
    const auto verdict = report.verdicts.find(timing.kernel);
    const bool passed = verdict != report.verdicts.end() && verdict->second.failure.empty();
    if (passed || timing.kernel.empty()) cases[{timing.operation, timing.rows}].push_back(timing);
  }
  for (auto& [name, timings] : cases) std::ranges::sort(timings, {}, &KernelTiming::microseconds);
  return cases;
}

std::string Fastest(const KernelReport& report, const std::vector<KernelTiming>& sorted,
                    bool with_experimental) {
  for (const KernelTiming& timing : sorted) {
    if (timing.kernel.empty()) break;
    if (with_experimental || !report.verdicts.at(timing.kernel).experimental) return timing.kernel;
  }
  return "";
}

std::string ShownName(const std::string& kernel) { return kernel.empty() ? "portable" : kernel; }

}  // namespace

absl::StatusOr<KernelReport> KernelReport::FromJson(std::string_view text) {
  try {
    return nlohmann::json::parse(text).get<KernelReport>();
  } catch (const nlohmann::json::exception& error) {
    return absl::DataLossError(error.what());
  }
}

std::string KernelReport::ToJson() const {
  return nlohmann::json(*this).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

int KernelReport::dropped() const {
  const auto failed = [](const auto& verdict) { return !verdict.second.failure.empty(); };
  return static_cast<int>(std::ranges::count_if(verdicts, failed));
}

KernelChoices KernelReport::Choose(bool with_experimental) const {
  KernelChoices choices;
  std::map<std::string, int> rows_covered;
  for (const auto& [name, sorted] : SortTimings(*this)) {
    const auto& [operation, rows] = name;
    const int first_rows = std::exchange(rows_covered[operation], rows) + 1;
    choices[operation][first_rows] = Fastest(*this, sorted, with_experimental);
  }
  return choices;
}

std::string KernelReport::Table(bool with_experimental) const {
  std::string text = platform + "\n\n| Kernel | Verdict |\n|---|---|\n";
  for (const auto& [name, verdict] : verdicts) {
    std::string said = "passed";
    if (verdict.experimental && !with_experimental) said += "; off without --experimental-kernels";
    if (!verdict.failure.empty()) said = "dropped: " + verdict.failure;
    absl::StrAppendFormat(&text, "| %s | %s |\n", name, said);
  }
  text += "\n| Operation | Rows | Chosen | Microseconds |\n|---|---|---|---|\n";
  for (const auto& [name, sorted] : SortTimings(*this)) {
    absl::StrAppendFormat(&text, "| %s | %d | %s |", name.first, name.second,
                          ShownName(Fastest(*this, sorted, with_experimental)));
    for (const KernelTiming& timing : sorted) {
      absl::StrAppendFormat(&text, " %s %.1f%s", ShownName(timing.kernel), timing.microseconds,
                            &timing == &sorted.back() ? " |\n" : ",");
    }
  }
  return text;
}

}  // namespace tandem
