#include "worker/kernel_check/kernel_check.h"

#include <poll.h>

#include <fstream>
#include <map>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "proto/model_files/hub_cache.h"
#include "proto/model_files/weight_hashes.h"
#include "proto/runtime/files.h"
#include "proto/runtime/metrics.h"
#include "proto/runtime/process.h"
#include "worker/kernel_check/run_trials.h"

namespace tandem {
namespace {

using Verdicts = std::map<std::string, KernelVerdict>;

// Starting CUDA and making a large trial's weights take longer than any kernel.
constexpr std::chrono::seconds kLeastSetUpDeadline(120);

Verdicts KernelsFor(const FastKernels& fast, const KernelCheckOptions& options) {
  Verdicts kernels;
  for (const Operation& operation : options.operations) {
    if (options.most_rows < fast.LeastRows(operation)) continue;
    for (const FastKernelInfo& kernel : fast.For(operation)) {
      if (kernel.experimental && !options.with_experimental) continue;
      kernels[kernel.name].experimental = kernel.experimental;
    }
  }
  return kernels;
}

// Runs a child on these kernels. If it does not finish, `running` is the kernel that it was in.
absl::StatusOr<KernelReport> RunCheckProcess(const KernelCheckOptions& options,
                                             const Verdicts& kernels, std::string& running) {
  std::error_code error;
  Command command = {std::filesystem::read_symlink("/proc/self/exe", error), options.arguments};
  const auto name = [](std::string* out, const auto& kernel) { out->append(kernel.first); };
  command.arguments.insert(command.arguments.end(),
                           {kCheckKernelsFlag, absl::StrJoin(kernels, ",", name), kCheckRowsFlag,
                            absl::StrCat(options.most_rows)});
  ASSIGN_OR_RETURN(const std::unique_ptr<ChildProcess> child, ChildProcess::Start(command));
  while (child->output() >= 0) {
    const auto deadline =
        running.empty() ? std::max(options.deadline, kLeastSetUpDeadline) : options.deadline;
    pollfd ready = {.fd = child->output(), .events = POLLIN};
    if (poll(&ready, 1, static_cast<int>(std::chrono::milliseconds(deadline).count())) == 0) {
      return absl::DeadlineExceededError(
          absl::StrCat("it did not end in ", deadline.count(), " s"));
    }
    for (const std::string& whole : child->ReadLines()) {
      std::string_view line = whole;
      if (absl::ConsumePrefix(&line, kReportLine)) return KernelReport::FromJson(line);
      if (absl::ConsumePrefix(&line, kErrorLine)) return absl::InternalError(line);
      if (absl::ConsumePrefix(&line, kRunningLine)) running = line;
    }
  }
  RETURN_IF_ERROR(child->Wait());
  return absl::InternalError("the check ended without a report");
}

// Whenever a kernel ends the child, it is dropped and the others start afresh.
absl::StatusOr<KernelReport> CheckInChildren(const KernelCheckOptions& options, Verdicts kernels) {
  KernelReport report;
  Verdicts fatal;
  while (!kernels.empty()) {
    std::string running;
    absl::StatusOr<KernelReport> result = RunCheckProcess(options, kernels, running);
    if (result.ok()) {
      report = *std::move(result);
      break;
    }
    auto culprit = kernels.extract(running);
    if (culprit.empty()) return result.status();
    culprit.mapped().failure = result.status().message();
    fatal.insert(std::move(culprit));
  }
  report.verdicts.merge(fatal);
  return report;
}

// Named after all that a verdict depends on.
absl::StatusOr<std::filesystem::path> VerdictFile(Backend& backend,
                                                  const KernelCheckOptions& options) {
  ASSIGN_OR_RETURN(const std::string build, ReadTextFile(options.module));
  std::string facts = absl::StrCat(backend.fast_kernels()->platform(), "\n", Sha256(build), "\n",
                                   backend.numeric_class(), "\n", options.most_rows);
  for (const Operation& operation : options.operations) {
    absl::StrAppend(&facts, "\n", operation.name());
  }
  return HubHome() / "tandem" / "kernels" / (Sha256(facts) + ".json");
}

}  // namespace

absl::StatusOr<KernelReport> CheckKernels(Backend& backend, const KernelCheckOptions& options) {
  const FastKernels* fast = backend.fast_kernels();
  const Verdicts kernels = fast != nullptr ? KernelsFor(*fast, options) : Verdicts();
  if (kernels.empty()) return KernelReport();
  ASSIGN_OR_RETURN(const std::filesystem::path file, VerdictFile(backend, options));
  if (options.use_cache) {
    // A file that is missing or half written is no JSON.
    absl::StatusOr<KernelReport> cached = KernelReport::FromJson(ReadTextFile(file).value_or(""));
    if (cached.ok()) {
      // It may be of a check with the experimental kernels, or of one without.
      std::erase_if(cached->verdicts, [&](const auto& at) { return !kernels.contains(at.first); });
      if (cached->verdicts.size() == kernels.size()) return cached;
    }
  }
  LOG(INFO) << "checking " << kernels.size() << " fast kernels on this GPU, once for this model";
  ASSIGN_OR_RETURN(KernelReport report, CheckInChildren(options, kernels));
  report.platform = fast->platform();
  std::error_code error;
  std::filesystem::create_directories(file.parent_path(), error);
  if (!(std::ofstream(file) << report.ToJson() << std::flush)) {
    LOG(WARNING) << "cannot write " << file.string()
                 << ", so the next start checks the kernels again";
  }
  return report;
}

int ChooseKernels(Backend& backend, const KernelCheckOptions& options) {
  const absl::StatusOr<KernelReport> report = CheckKernels(backend, options);
  if (!report.ok()) {
    LOG(WARNING) << "only the portable kernels are used, since the fast ones cannot be checked: "
                 << report.status().message();
    return static_cast<int>(KernelsFor(*backend.fast_kernels(), options).size());
  }
  if (report->verdicts.empty()) return 0;
  for (const auto& [name, verdict] : report->verdicts) {
    LOG_IF(WARNING, !verdict.failure.empty())
        << "dropped the fast kernel " << name << ", which changes no answer: " << verdict.failure;
  }
  LOG(INFO) << std::ssize(report->verdicts) - report->dropped() << " of " << report->verdicts.size()
            << " fast kernels have passed on this GPU (see --self-check)";
  backend.fast_kernels()->Use(report->Choose(options.with_experimental));
  return report->dropped();
}

std::string KernelMetrics(int dropped) {
  MetricsPage page;
  page.Gauge("tandem_dropped_kernels", "Fast GPU kernels that did not pass their check.", dropped);
  return page.text();
}

std::vector<Operation> TypicalOperations(DType type, bool fp8_cache) {
  using Kind = Operation::Kind;
  const auto matrix = [&](int rows, int columns, bool gated, int count) {
    return MatrixShape{rows, columns, type, gated, {}, count, /*scale_columns=*/128};
  };
  return {{Kind::kProduct, matrix(6144, 4096, false, 1)},
          {Kind::kProduct, matrix(4096, 4096, false, 1)},
          {Kind::kProduct, matrix(24576, 4096, true, 1)},
          {Kind::kProduct, matrix(4096, 12288, false, 1)},
          {Kind::kProduct, matrix(151936, 4096, false, 1)},
          {Kind::kProduct, matrix(5120, 2048, false, 1)},
          {Kind::kProduct, matrix(2048, 4096, false, 1)},
          {Kind::kExperts, matrix(1536, 2048, true, 128), 8},
          {Kind::kExperts, matrix(2048, 768, false, 128), 8},
          {.kind = Kind::kAttention, .attention = {32, 8, 128, 0, false, fp8_cache}}};
}

}  // namespace tandem
