#pragma once

#include <string_view>

#include "router/text/template/syntax.h"
#include "router/text/template/value.h"

namespace tandem::jinja {

// Parses `source`, and checks that its filters and tests exist. As in Jinja, an unknown one inside
// a condition's branch is an error only if that branch runs. Throws Error.
Program Compile(std::string_view source);

// Renders `program`. `unix_time` is what strftime_now shows. Throws Error.
Text Run(const Program& program, const Dict& variables, int64_t unix_time);

}  // namespace tandem::jinja
