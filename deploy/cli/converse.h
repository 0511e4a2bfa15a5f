#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "deploy/cli/client.h"
#include "deploy/cli/serve.h"

namespace tandem {

struct ConverseOptions {
  std::string server;  // One router, or several with commas between.
  ClientOptions client;
  ServerOptions private_server;  // Used instead of `server` if it names a model.
  std::optional<std::string> system;
  // What is unset is left to the server.
  std::optional<uint32_t> max_tokens;
  std::optional<float> temperature;
  std::optional<uint32_t> top_k;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<uint64_t> seed;
  std::vector<std::string> stop;
};

// Both commands stream answers to standard output.

// `tandem generate`: answers `prompt`, or else standard input, as a chat message or as `raw` text.
absl::Status Generate(const ConverseOptions& options, std::optional<std::string> prompt, bool raw);

// `tandem chat`: answers each line of standard input, in one conversation.
absl::Status Chat(const ConverseOptions& options);

}  // namespace tandem
