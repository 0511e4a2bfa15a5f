#pragma once

#include "engine/models/dense_spec.h"

namespace tandem {

// What Qwen3 has in common with its kin.
DenseTraits Qwen3Traits(const Config& config);

// The DecoderFamily of Qwen3, whose layers a DSpark drafter has too.
DecoderSpec Qwen3Spec(const ModelSource& source);

}  // namespace tandem
