#pragma once

#include "absl/status/status.h"

namespace tandem {

// The HTTP status for an error of the router. Client libraries retry 429 and 5xx, so a request that
// can never succeed gets neither.
int HttpStatusOf(const absl::Status& error);

}  // namespace tandem
