#pragma once

#include "engine/models/decoder_spec.h"

namespace tandem {

// The DecoderFamily of Qwen3, whose layers a DSpark drafter has too.
DecoderSpec Qwen3Spec(const ModelSource& source);

}  // namespace tandem
