#pragma once

#include <cstdint>

namespace tandem {

// An index into the model's vocabulary.
using TokenId = int32_t;

}  // namespace tandem
