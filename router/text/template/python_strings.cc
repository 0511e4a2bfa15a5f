#include "router/text/template/python_strings.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"

namespace tandem {
namespace {

std::string_view Take(std::string_view& rest, size_t count) {
  const std::string_view taken = rest.substr(0, count);
  rest.remove_prefix(taken.size());
  return taken;
}

bool StartsLiteral(std::string_view rest) {
  return rest.starts_with('"') || rest.starts_with('\'');
}

std::string TakeLiteral(std::string_view& rest) {
  const bool triple = rest.starts_with(std::string(3, rest[0]));
  const std::string_view quote = Take(rest, triple ? 3 : 1);
  std::string escaped;
  while (!rest.empty() && !absl::ConsumePrefix(&rest, quote)) {
    const std::string_view piece = Take(rest, rest[0] == '\\' ? 2 : 1);
    if (piece == "\n") {
      escaped += "\\n";
    } else if (piece == "\"") {
      escaped += "\\\"";
    } else if (piece != "\\\n" && piece != "\\") {
      escaped += piece;
    }
  }
  return escaped;
}

std::string_view TakeName(std::string_view& rest) {
  const auto in_name = [](char c) { return absl::ascii_isalnum(c) || c == '_'; };
  return Take(rest, std::ranges::find_if_not(rest, in_name) - rest.begin());
}

}  // namespace

std::vector<PythonString> ReadPythonStrings(std::string_view source) {
  const std::string text = absl::StrReplaceAll(source, {{"\r\n", "\n"}});
  std::vector<PythonString> strings;
  std::string label;
  bool joins = false;  // Whether a literal here would continue the last.
  int brackets = 0;
  for (std::string_view rest = text; !rest.empty();) {
    if (StartsLiteral(rest)) {
      if (!joins) strings.push_back({label});
      label = TakeLiteral(rest);
      strings.back().escaped += label;
      joins = true;
    } else if (const std::string_view name = TakeName(rest); !name.empty()) {
      if (name.size() <= 2 && StartsLiteral(rest)) continue;  // A prefix, as in f"".
      label = name;
      joins = false;
    } else if (rest[0] == '#') {
      Take(rest, rest.find('\n'));
    } else {
      const char c = Take(rest, 1)[0];
      brackets += std::ranges::count("([{", c) - std::ranges::count(")]}", c);
      joins &= c == ' ' || c == '\t' || (c == '\n' && brackets > 0);
    }
  }
  return strings;
}

}  // namespace tandem
