#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "deploy/cli/server_link.h"

namespace tandem {

struct ConverseOptions {
  ServerChoice server;
  std::optional<std::string> system;
  // What is unset is left to the server.
  std::optional<uint32_t> max_tokens;
  std::optional<double> temperature;
  std::optional<uint32_t> top_k;
  std::optional<double> top_p;
  std::optional<double> min_p;
  std::optional<uint64_t> seed;
  std::vector<std::string> stop;
};

struct GenerateOptions {
  std::optional<std::string> prompt;  // Unset reads standard input.
  bool raw = false;                   // The prompt is plain text, and not a chat message.
  bool json = false;                  // Prints a record in place of the text.
};

// Both commands stream answers to standard output.

// `tandem generate`: answers one prompt.
absl::Status Generate(const ConverseOptions& options, const GenerateOptions& generate);

// `tandem chat`: answers each line of standard input, in one conversation.
absl::Status Chat(const ConverseOptions& options);

}  // namespace tandem
