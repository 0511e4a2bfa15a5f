#pragma once

#include <string_view>

#include "absl/status/status.h"
#include "tandem/v1/inference.pb.h"

namespace tandem {

// Null unless `name` is that of one of the model's adapters.
const v1::Adapter* AdapterNamed(std::string_view name, const v1::GetModelResponse& model);

// NotFound unless `name` is empty, the served model's, or that of one of its adapters.
absl::Status CheckModelName(std::string_view name, const v1::GetModelResponse& model);

}  // namespace tandem
