#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/runtime/files.h"

// What JSON Schema's keywords mean, apart from any grammar. A `path` is the JSON pointer of the
// schema, for errors.

namespace tandem {

absl::Status SchemaError(std::string_view path, std::string_view what);

// The keywords of `schema` that constrain a value, each checked to be supported and well formed.
// `true` gives an empty object, `false` an error, and const becomes enum. Subschemas stay as they
// are.
absl::StatusOr<Json> Constraints(const Json& schema, const std::string& path);

// The schema within `root` that the $ref `reference` points to.
absl::StatusOr<const Json*> Resolve(const Json& root, const std::string& reference,
                                    const std::string& path);

// The constraints of `schema`, with those of its $ref and allOf merged in.
absl::StatusOr<Json> Flatten(const Json& root, const Json& schema, const std::string& path);

// The constraints that hold where both sets of constraints do.
absl::StatusOr<Json> Merge(Json a, const Json& b, const std::string& path);

// The types that flattened constraints name; none if they name none.
std::vector<std::string> DeclaredTypes(const Json& constraints);

// The types to generate: those declared, or else those that the keywords speak of.
std::vector<std::string> TypesToGenerate(const Json& schema);

// The values of an enum that meet the other constraints beside it.
absl::StatusOr<std::vector<Json>> EnumValues(const Json& constraints, const std::string& path);

// The schemas among which flattened constraints let one choose by `keyword`, anyOf or oneOf. No
// value generated for one branch of a oneOf matches another.
absl::StatusOr<std::vector<Json>> Branches(const Json& root, const Json& constraints,
                                           const std::string& keyword, const std::string& path);

}  // namespace tandem
