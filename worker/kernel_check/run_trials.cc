#include "worker/kernel_check/run_trials.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "absl/status/status_macros.h"
#include "worker/kernel_check/report.h"
#include "worker/kernel_check/trial.h"

namespace tandem {
namespace {

// Kernels are timed at these numbers of rows, and are checked there and at one more.
constexpr std::array kTimedRows = {16, 32, 64, 128, 256, 512, 1024, 4096};

class TrialRunner {
 public:
  TrialRunner(Backend& backend, const std::set<std::string>& kernels, std::ostream& parent)
      : backend_(backend), fast_(*backend.fast_kernels()), kernels_(kernels), parent_(parent) {}

  const KernelReport& report() const { return report_; }

  absl::Status Check(const Operation& operation, int most_rows) {
    std::vector<FastKernelInfo> kernels = fast_.For(operation);
    std::erase_if(kernels,
                  [&](const FastKernelInfo& kernel) { return !kernels_.contains(kernel.name); });
    if (kernels.empty()) return absl::OkStatus();
    Use(operation, "");
    ASSIGN_OR_RETURN(
        const std::unique_ptr<KernelTrial> trial,
        KernelTrial::Create(backend_, operation, std::min(most_rows, kTimedRows.back())));
    int first = fast_.LeastRows(operation);
    for (const int edge : kTimedRows) {
      const int last = std::min(edge, trial->most_rows());
      if (last < first) continue;
      if (first < last) {
        RETURN_IF_ERROR(Compare(operation, *trial, kernels, first, /*timed=*/false));
      }
      RETURN_IF_ERROR(Compare(operation, *trial, kernels, last, /*timed=*/true));
      first = last + 1;
    }
    return absl::OkStatus();
  }

 private:
  void Use(const Operation& operation, const std::string& kernel) {
    parent_ << kRunningLine << kernel << '\n' << std::flush;
    fast_.Use({{operation.name(), {{0, kernel}}}});
  }

  absl::Status Compare(const Operation& operation, KernelTrial& trial,
                       const std::vector<FastKernelInfo>& kernels, int rows, bool timed) {
    const auto time = [&](const std::string& kernel) -> absl::Status {
      if (!timed) return absl::OkStatus();
      ASSIGN_OR_RETURN(const double microseconds, trial.Microseconds(rows));
      report_.timings.push_back({operation.name(), rows, kernel, microseconds});
      return absl::OkStatus();
    };
    Use(operation, "");
    ASSIGN_OR_RETURN(const std::vector<float> expected, trial.Result(rows));
    RETURN_IF_ERROR(time(""));
    for (const FastKernelInfo& kernel : kernels) {
      KernelVerdict& verdict = report_.verdicts[kernel.name];
      verdict.experimental = kernel.experimental;
      if (!verdict.failure.empty()) continue;
      Use(operation, kernel.name);
      ASSIGN_OR_RETURN(const std::vector<float> result, trial.Result(rows));
      if (std::memcmp(result.data(), expected.data(), sizeof(float) * result.size()) == 0) {
        RETURN_IF_ERROR(time(kernel.name));
      } else {
        verdict.failure = absl::StrCat("it differs from the portable kernel at ", rows, " rows of ",
                                       operation.name());
      }
    }
    return absl::OkStatus();
  }

  Backend& backend_;
  FastKernels& fast_;
  const std::set<std::string>& kernels_;
  std::ostream& parent_;
  KernelReport report_;
};

}  // namespace

absl::Status RunKernelTrials(Backend& backend, std::span<const Operation> operations, int most_rows,
                             const std::set<std::string>& kernels, std::ostream& parent) {
  if (backend.fast_kernels() == nullptr) {
    return absl::FailedPreconditionError("this device has no fast kernels");
  }
  TrialRunner runner(backend, kernels, parent);
  for (const Operation& operation : operations) {
    if (absl::Status status = runner.Check(operation, most_rows); !status.ok()) {
      parent << kErrorLine << status.message() << '\n' << std::flush;
      return status;
    }
  }
  parent << kReportLine << runner.report().ToJson() << '\n' << std::flush;
  return absl::OkStatus();
}

}  // namespace tandem
