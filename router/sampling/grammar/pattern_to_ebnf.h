#pragma once

// JSON Schema's `pattern`, which is searched for in a string unless it has anchors.

#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "router/sampling/grammar/regex_syntax.h"

namespace tandem {

// The grammar of a JSON string, from just after its opening quote.
struct JsonStringRules {
  std::string start;                          // The name of a rule.
  std::map<std::string, std::string> bodies;  // By name.
  Count counted;                              // What a LengthCounter will ask of the string.
};

// The rules of a string that matches `pattern` and has `length` characters. `id` is appended to the
// rules' names.
absl::StatusOr<JsonStringRules> JsonPatternToEbnf(std::string_view pattern, Count length, int id);

// An EBNF group for such a string without quotes or escapes, as Spelling::kBareString has it.
absl::StatusOr<std::string> BarePatternToEbnf(std::string_view pattern, Count length);

}  // namespace tandem
