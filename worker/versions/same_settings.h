#pragma once

#include <map>
#include <string>

#include "absl/status/status.h"

namespace tandem {

// Fails, naming the key, if an update's config.json contradicts the served one. Both are given as
// ModelIdentity::settings. transformers writes its defaults out when it saves a model, and has
// moved the keys of RoPE, so a key that only one of them has is no contradiction.
absl::Status CheckSameSettings(const std::map<std::string, std::string>& served,
                               const std::map<std::string, std::string>& update);

}  // namespace tandem
