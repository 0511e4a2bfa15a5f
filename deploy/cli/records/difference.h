#pragma once

#include <optional>
#include <string>

#include "proto/runtime/files.h"

namespace tandem {

// Where the answer in `record` first differs from `reply`, the server's body for the same request.
std::optional<std::string> FindDifference(const Json& record, const Json& reply);

// The parts in which two fingerprints differ, such as "f32, not bf16".
std::string CompareFingerprints(const std::string& recorded, const std::string& served);

}  // namespace tandem
