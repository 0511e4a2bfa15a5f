#pragma once

// JSON Schema's `pattern`, which is searched for in a string unless it has anchors.

#include <map>
#include <string>
#include <vector>

#include "router/sampling/grammar/regex_syntax.h"

namespace tandem {

// The grammar of a JSON string, from just after its opening quote.
struct JsonStringRules {
  std::string start;                          // The name of a rule.
  std::map<std::string, std::string> bodies;  // By name.
  Count counted;                              // What a LengthCounter will ask of the string.
};

// The rules of a string in which one of `branches` is found. It has `length` characters, unless the
// two are too intricate to combine. `id` is appended to the rules' names.
JsonStringRules JsonPatternToEbnf(const std::vector<RegexBranch>& branches, Count length, int id);

// An EBNF group for such a string without quotes or escapes, as Spelling::kBareString has it.
std::string BarePatternToEbnf(const std::vector<RegexBranch>& branches, Count length);

}  // namespace tandem
