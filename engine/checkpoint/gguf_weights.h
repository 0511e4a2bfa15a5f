#pragma once

#include <filesystem>
#include <memory>

#include "absl/status/statusor.h"
#include "engine/checkpoint/weight_source.h"
#include "proto/runtime/files.h"

namespace tandem {

// The tensors of a GGUF file, under the names and with the values that transformers gives them.
// With `headers_only` the file may end after its header, and then no values can be read.
absl::StatusOr<std::unique_ptr<WeightSource>> OpenGgufWeights(const std::filesystem::path& file,
                                                              bool headers_only);

// Llama 3's RoPE scaling is a tensor in GGUF, with a divisor for each frequency. This adds it to
// the file's `config`. Without the tensor's values, as for a plan, the divisors are 1.
absl::Status AddRopeDivisors(const std::filesystem::path& file, Json& config);

}  // namespace tandem
