#pragma once

// Fixed inputs whose logits go into the name of a numeric class. They catch what its other facts
// miss, such as a change to a kernel.

#include <memory>

#include "absl/crc/crc32c.h"
#include "absl/status/statusor.h"
#include "engine/engine.h"

namespace tandem {

// Extends `hash` by the logits of two decode steps.
absl::StatusOr<absl::crc32c_t> ProbeDecode(Engine& engine, absl::crc32c_t hash);

// Extends `hash` by the last logits of a prompt that is long enough for prefill's kernels, and
// draws from them. It runs in a small engine of its own, so it can warm a backend up before the
// cache is sized.
absl::StatusOr<absl::crc32c_t> ProbePrefill(const std::shared_ptr<Backend>& backend,
                                            const std::shared_ptr<Communicator>& ranks,
                                            const std::shared_ptr<const LoadedModel>& model,
                                            absl::crc32c_t hash);

// Both probes, as LoadEngine runs them for a served context of this length, but in small engines of
// their own. It refuses weights whose logits are not finite.
absl::StatusOr<absl::crc32c_t> ProbeApart(const std::shared_ptr<Backend>& backend,
                                          const std::shared_ptr<Communicator>& ranks,
                                          const std::shared_ptr<const LoadedModel>& model,
                                          int context_length);

}  // namespace tandem
