#pragma once

#include <memory>

#include "engine/checkpoint/quantization.h"

namespace tandem {

// Has every tensor that is asked for, stored as a release with this quantisation would store it. A
// value depends on its tensor's name and shape and on its place there, so not on how ranks split
// it.
std::unique_ptr<WeightSource> NewSyntheticWeights(const Quantization& quantization);

}  // namespace tandem
