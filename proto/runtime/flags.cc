#include "proto/runtime/flags.h"

// With CLI11_COMPILE, CLI11's headers only declare its functions. They are compiled once, here.
#include <CLI/impl/App_inl.hpp>
#include <CLI/impl/Argv_inl.hpp>
#include <CLI/impl/Config_inl.hpp>
#include <CLI/impl/Encoding_inl.hpp>
#include <CLI/impl/ExtraValidators_inl.hpp>
#include <CLI/impl/Formatter_inl.hpp>
#include <CLI/impl/Option_inl.hpp>
#include <CLI/impl/Split_inl.hpp>
#include <CLI/impl/StringTools_inl.hpp>
#include <CLI/impl/TypeTools_inl.hpp>
#include <CLI/impl/Validators_inl.hpp>

#include <cstdlib>
#include <iostream>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

namespace tandem {
namespace {

constexpr int kUsageError = 2;

void NameVariables(CLI::App& app) {
  for (CLI::Option* option : app.get_options()) {
    if (option->get_lnames().empty() || option == app.get_help_ptr() ||
        option == app.get_version_ptr()) {
      continue;
    }
    const std::string name = absl::StrReplaceAll(option->get_lnames().front(), {{"-", "_"}});
    option->envname("TANDEM_" + absl::AsciiStrToUpper(name));
  }
  for (CLI::App* command : app.get_subcommands({})) NameVariables(*command);
}

// CLI11 drops a variable that fails its option's check and keeps the default. This throws instead.
// After a failed parse it also converts the variables again, to name the one at fault.
void CheckVariables(CLI::App& app, bool parse_failed) {
  for (CLI::Option* option : app.get_options()) {
    const char* value = std::getenv(option->get_envname().c_str());
    if (value == nullptr || *value == '\0') continue;
    if (option->count() == 0) {
      option->add_result(value);
    } else if (option->results().front() != value) {
      continue;
    }
    try {
      if (parse_failed || !option->get_callback_run()) option->run_callback();
    } catch (const CLI::ParseError& error) {
      throw CLI::ValidationError(absl::StrCat(option->get_envname(), "=", value), error.what());
    }
  }
  for (CLI::App* command : app.get_subcommands()) CheckVariables(*command, parse_failed);
}

}  // namespace

std::optional<int> ParseFlags(CLI::App& app, int argc, char** argv) {
  app.set_version_flag("--version", "Tandem " TANDEM_VERSION);
  NameVariables(app);
  try {
    try {
      app.parse(argc, argv);
    } catch (const CLI::Success&) {
      throw;
    } catch (const CLI::ParseError&) {
      CheckVariables(app, /*parse_failed=*/true);
      throw;
    }
    CheckVariables(app, /*parse_failed=*/false);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    std::cerr << "error: " << error.what() << " (see --help)\n";
    return kUsageError;
  }
  return std::nullopt;
}

}  // namespace tandem
