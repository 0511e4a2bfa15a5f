#pragma once

#include <memory>

#include "engine/load.h"
#include "tests/temporary_folder.h"

namespace tandem {

inline constexpr int kTinyVocabulary = 70;
inline constexpr int kTinyContext = 320;
inline constexpr int kTinyWidth = 40;

// A random two-layer Llama with biases, the same for a seed. It has four heads and two key heads.
void WriteTinyModel(const TemporaryFolder& folder, uint32_t seed = 1);
absl::StatusOr<LoadedEngine> LoadTinyEngine(const LoadOptions& options = {},
                                            Precision precision = Precision::kBFloat16,
                                            int threads = 1, uint32_t seed = 1);

}  // namespace tandem
