#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/runtime/command_line.h"

namespace tandem {

// What `tandem serve --help` says of vLLM's flags.
std::string DescribeVllmFlags();

// Lets a command line of `vllm serve` run as one of `tandem serve`: it gives vLLM's flags our
// names, and drops those that are not needed. Returns a note for each that it dropped. Fails, with
// the way out, on a flag that asks for something that Tandem would not do.
absl::StatusOr<std::vector<std::string>> TranslateVllmFlags(CommandLine& line);

}  // namespace tandem
