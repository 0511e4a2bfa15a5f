#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>

#include "absl/status/status.h"
#include "router/text/tokenizer/bpe.h"

namespace tandem {

// Reads the JSON object in `path` into `root`. With `bpe`, the entries of model.vocab and
// model.merges go straight there: as JSON values they would take most of the time to load.
absl::Status ReadTokenizerJson(const std::filesystem::path& path, nlohmann::json& root,
                               BpeSpec* bpe = nullptr);

}  // namespace tandem
