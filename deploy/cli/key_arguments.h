#pragma once

// API keys that were given as arguments, which any user of the machine can read in /proc.

#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace tandem {

// Overwrites `keys` in this process's own command line, so that `ps` no longer shows them.
void HideKeys(const std::vector<std::string>& keys, std::span<char*> argv);

// Fails if a router would not read one of the keys as it is. The message does not quote it.
absl::Status CheckKeys(const std::vector<std::string>& keys);

// Returns the descriptor, which the caller must close, of a file in memory that has the keys in the
// form of --api-keys-file. A child that gets it as its standard input has no key in its arguments
// or its environment.
absl::StatusOr<int> WriteKeysToMemory(const std::vector<std::string>& keys);

}  // namespace tandem
