#pragma once

#include <span>
#include <string_view>

#include "router/api/dialect/json_field.h"

namespace tandem {

// Refuses each member of a body that Tandem does not read, and whose sender expects it to change
// the answer: a setting of another server, unless its value changes nothing, or a near miss of a
// known name. Other members pass, and so do `own_fields`, which are left to the body's dialect.
void RefuseForeignFields(const JsonField& body, std::span<const std::string_view> own_fields);

// For a body whose settings belong in its member `member`. Refuses those that stand in the body
// itself, where they would be ignored, and all that RefuseForeignFields does.
void RefuseSettingsOutside(std::string_view member, const JsonField& body,
                           std::span<const std::string_view> own_fields);

}  // namespace tandem
