#pragma once

#include <memory>

#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "engine/models/decoder_spec.h"
#include "engine/models/model.h"

namespace tandem {

// Fills in a spec from `source.config`, and records what is wrong in that config's status. It may
// ask `source.loader` which names the checkpoint has.
using DecoderFamily = DecoderSpec (*)(const ModelSource& source);

absl::StatusOr<std::unique_ptr<Model>> LoadDecoder(const ModelSource& source,
                                                   const DecoderSpec& spec);

// For Architecture::load.
template <DecoderFamily kFamily>
absl::StatusOr<std::unique_ptr<Model>> LoadFamily(const ModelSource& source) {
  const DecoderSpec spec = kFamily(source);
  RETURN_IF_ERROR(source.config.status());
  return LoadDecoder(source, spec);
}

}  // namespace tandem
