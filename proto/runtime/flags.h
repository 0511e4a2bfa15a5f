#pragma once

#include <CLI/CLI.hpp>
#include <optional>

#include "proto/runtime/command_line.h"

namespace tandem {

// Gives every long option of `app` and its subcommands an environment variable (--cache-tokens is
// TANDEM_CACHE_TOKENS; the command line wins), then parses. Returns the exit code if the program
// should end: 0 after --help or --version, 2 after printing what is wrong with a flag or a
// variable. Act on the values after this returns, not in CLI11 callbacks, which run before the last
// check.
std::optional<int> ParseFlags(CLI::App& app, const CommandLine& line);
std::optional<int> ParseFlags(CLI::App& app, int argc, char** argv);

}  // namespace tandem
