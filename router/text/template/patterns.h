#pragma once

#include <cstdint>

#include "router/text/template/value.h"

// Python's ways of filling in the fields of a pattern. Bytes that came from the request stay
// marked.
namespace tandem::jinja {

// pattern % values.
Text FormatPercent(const Text& pattern, const Value& values);

// pattern.format(arguments).
Text FormatBraces(const Text& pattern, const Arguments& arguments);

// datetime.strftime in the C locale, for a time in UTC.
Text FormatTime(const Text& pattern, int64_t unix_time);

}  // namespace tandem::jinja
