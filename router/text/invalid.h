#pragma once

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace tandem {

// A refusal of bad input, with the parts of its message.
template <class... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

}  // namespace tandem
