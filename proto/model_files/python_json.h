#pragma once

// Python's json module writes Infinity, -Infinity and NaN, which JSON lacks. transformers reads
// those, and since version 5 writes them as {"__float__": "Infinity"}.

#include <string>
#include <string_view>

#include "proto/runtime/files.h"

namespace tandem {

// Rewrites the first form as the second, so that any JSON parser takes `text`.
std::string TagSpecialFloats(std::string_view text);

// Turns the second form into numbers, anywhere in `value`.
void DecodeSpecialFloats(Json& value);

}  // namespace tandem
