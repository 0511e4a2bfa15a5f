#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "proto/runtime/files.h"

namespace tandem {

// A JSON Schema of any draft from 4 to 2020-12, in the one form that the grammar and the validator
// read. It has only keywords that constrain a value, all well formed and meant as in 2020-12, with
// these differences:
//   - The three kinds of reference are all `$ref`, whose value is a key of `schemas`.
//   - `dependencies` stays. It, dependentRequired and dependentSchemas map names to schemas.
//   - From draft 7, a contentEncoding of base64 and a contentMediaType of JSON constrain a string.
struct SchemaDocument {
  enum class Faults {
    kRefuse,    // A malformed keyword, or a reference that leads nowhere, is an error.
    kLeaveOut,  // It is dropped.
  };

  static absl::StatusOr<SchemaDocument> Read(const Json& schema, Faults faults);

  // What SchemaValidator::Load takes.
  std::string Serialize() const;

  // The root, which is "#", and the target of each reference, by their JSON pointers.
  std::map<std::string, Json> schemas;
  std::set<std::string> patterns;  // Of `pattern` and patternProperties.
  bool has_unevaluated = false;    // It uses unevaluatedItems or unevaluatedProperties.
};

// Whether a pattern speaks of the whole string, from ^ to $.
inline bool IsAnchored(const std::string& pattern) {
  return pattern.starts_with('^') && pattern.ends_with('$');
}

}  // namespace tandem
