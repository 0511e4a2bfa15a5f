#include "worker/kernel_flags.h"

#include <algorithm>
#include <iostream>

#include "absl/status/status_macros.h"
#include "kernels/cuda_module.h"
#include "proto/runtime/serving_flags.h"
#include "worker/kernel_check/run_trials.h"

namespace tandem {

void KernelFlags::Declare(CLI::App& app, DeviceOptions& device) {
  app.add_flag("--fp8-arithmetic", device.fp8_arithmetic,
               "On an H100, round the inputs of block-scaled FP8 weights to FP8 too. It changes "
               "answers, and the fingerprint");
  app.add_flag("--experimental-kernels", device.experimental_kernels,
               "Also use asynchronous GPU code that has yet to be proven on a card");
  app.add_flag("--self-check", self_check,
               "Check and time the GPU's fast kernels, print the table, and do not serve");
  ServingFlags::AddSeconds(app, "--self-check-seconds", deadline,
                           "How long a fast kernel may take in its check before it is dropped");
  const std::string hidden;  // The group that --help leaves out.
  app.add_option(kCheckKernelsFlag, child_kernels)->delimiter(',')->group(hidden);
  app.add_option(kCheckRowsFlag, child_rows)->group(hidden);
}

absl::StatusOr<KernelCheckOptions> KernelFlags::CheckOptions(const DeviceOptions& device,
                                                             Backend& backend,
                                                             std::vector<Operation> operations,
                                                             const LoadOptions& load) const {
  KernelCheckOptions options = {.most_rows = load.limits.max_batch_tokens,
                                .arguments = arguments,
                                .module = device.cuda_module,
                                .deadline = deadline,
                                .with_experimental = self_check || device.experimental_kernels,
                                .use_cache = !self_check};
  if (options.module.empty()) options.module = DefaultCudaModule();
  if (backend.fast_kernels() == nullptr) return options;
  if (operations.empty()) {
    const DType type = device.fp8_arithmetic ? DType::kFloat8 : DType::kBFloat16;
    options.operations = TypicalOperations(type, load.fp8_cache);
    return options;
  }
  options.operations = std::move(operations);
  const auto takes_fp8 = [&](const Operation& operation) {
    return std::ranges::any_of(backend.fast_kernels()->For(operation),
                               &FastKernelInfo::fp8_arithmetic);
  };
  if (device.fp8_arithmetic && std::ranges::none_of(options.operations, takes_fp8)) {
    return absl::InvalidArgumentError(
        "--fp8-arithmetic needs FP8 weights with a scale for each 128 columns, and this model has "
        "none");
  }
  return options;
}

absl::Status KernelFlags::OnlyCheck(const OpenedDevice& device, const KernelCheckOptions& options,
                                    bool with_experimental) const {
  if (!child_kernels.empty()) {
    return RunKernelTrials(*device.backend, options.operations, child_rows,
                           {child_kernels.begin(), child_kernels.end()}, std::cout);
  }
  ASSIGN_OR_RETURN(const KernelReport report, CheckKernels(*device.backend, options));
  if (report.verdicts.empty()) {
    std::cout
        << "No fast kernel applies here, so the portable ones are used. The fast ones need an "
           "sm_90 GPU, and a --dtype other than float32.\n";
    return absl::OkStatus();
  }
  std::cout << report.Table(with_experimental) << std::flush;
  if (report.dropped() == 0) return absl::OkStatus();
  return absl::InternalError(absl::StrCat(report.dropped(), " of ", report.verdicts.size(),
                                          " fast kernels failed, and will not be used"));
}

}  // namespace tandem
