#pragma once

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace tandem {

// An InvalidArgument error whose message is the parts, joined.
template <class... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

}  // namespace tandem
