#pragma once

#include <filesystem>

#include "absl/status/status.h"

namespace tandem {

// Fails, as a worker would, if the model's architecture, a feature or its quantisation is not
// supported. It needs no weights. A DSpark drafter is judged as far as it can be without a target.
absl::Status CheckSupported(const std::filesystem::path& model);

// Fails unless the DSpark drafter is supported and fits the target. It needs no weights.
absl::Status CheckDrafterFits(const std::filesystem::path& drafter,
                              const std::filesystem::path& target);

// Fails unless the config allows --draft mtp.
absl::Status CheckHasMtp(const std::filesystem::path& model);

}  // namespace tandem
