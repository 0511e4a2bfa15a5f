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
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"

namespace tandem {
namespace {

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

// Names the first flag or command that `app` did not know, and what may have been meant. It leaves
// out the flag's value, which may be a secret.
std::optional<std::string> DescribeUnknown(const CLI::App& app, const CommandLine& line) {
  const std::vector<CLI::App*> chosen = app.get_subcommands();
  const CLI::App& command = chosen.empty() ? app : *chosen.front();
  const std::vector<const CLI::App*> commands = command.get_subcommands({});
  bool has_extra_word = false;
  for (const std::string& word : app.remaining(/*recurse=*/true)) {
    if (word == "--") break;
    const std::string typed = word.substr(0, word.find('='));
    const bool is_flag = typed.starts_with('-');
    if (!is_flag && commands.empty()) {
      has_extra_word = true;
      continue;
    }
    std::vector<std::string> known;
    if (is_flag) {
      for (const CLI::Option* option : command.get_options()) {
        for (const std::string& name : option->get_lnames()) known.push_back("--" + name);
      }
      known.insert(known.end(), line.more_flags.begin(), line.more_flags.end());
    } else {
      for (const CLI::App* other : commands) known.push_back(other->get_name());
    }
    const std::string meant = GuessMeant(typed, known);
    if (meant == typed) return absl::StrCat(typed, " must come after ", command.get_name());
    const std::string fault = absl::StrCat("there is no ", is_flag ? "flag " : "command ", typed);
    if (!meant.empty()) return absl::StrCat(fault, "; did you mean ", meant, "?");
    return is_flag ? fault : absl::StrCat(fault, "; the commands are ", absl::StrJoin(known, ", "));
  }
  const CLI::Option* key = command.get_option_no_throw("--api-key");
  if (has_extra_word && key != nullptr && key->count() > 0) {
    return "there is an argument too many, which is not shown since it may be a key";
  }
  return std::nullopt;
}

}  // namespace

std::optional<int> ParseFlags(CLI::App& app, const CommandLine& line) {
  app.set_version_flag("--version", "Tandem " TANDEM_VERSION);
  NameVariables(app);
  try {
    try {
      // CLI11 takes the arguments from the back.
      app.parse(std::vector(line.arguments.rbegin(), line.arguments.rend()));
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
    // A mistyped flag comes first, since it may be why a required one seems to be missing.
    const std::optional<std::string> unknown = DescribeUnknown(app, line);
    return ReportUsageError(line,
                            unknown.value_or(absl::StrReplaceAll(error.what(), line.renamed)));
  }
  return std::nullopt;
}

std::optional<int> ParseFlags(CLI::App& app, int argc, char** argv) {
  if (app.get_name().empty()) app.name(argv[0]);
  return ParseFlags(app, {.arguments = {argv + 1, argv + argc}});
}

}  // namespace tandem
