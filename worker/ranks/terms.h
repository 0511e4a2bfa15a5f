#pragma once

#include <map>
#include <string>

namespace tandem {

// The settings that must be equal on all ranks, by the name that a refusal gives them: for example
// {"--dtype", "float32"}.
using Terms = std::map<std::string, std::string>;

// One of the terms. Raise it whenever what ranks say to each other changes.
inline constexpr int kRankProtocolVersion = 7;

}  // namespace tandem
