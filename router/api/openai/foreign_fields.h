#pragma once

#include "router/api/openai/json_field.h"

namespace tandem {

// Refuses each member of a body that Tandem does not read, and whose sender expects it to change
// the answer: a setting of another server, unless its value changes nothing, or a near miss of a
// known name. Other members pass.
void RefuseForeignFields(const JsonField& body);

}  // namespace tandem
