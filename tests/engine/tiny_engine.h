#pragma once

#include <memory>

#include "engine/load.h"

namespace tandem {

inline constexpr int kTinyVocabulary = 70;
inline constexpr int kTinyContext = 320;
inline constexpr int kTinyWidth = 40;

// A random two-layer Llama with biases, the same each time. It has four heads and two key heads.
absl::StatusOr<LoadedEngine> LoadTinyEngine(const LoadOptions& options = {},
                                            Precision precision = Precision::kBFloat16,
                                            int threads = 1);

}  // namespace tandem
