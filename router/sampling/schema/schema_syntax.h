#pragma once

// The drafts of JSON Schema, and the kind of value that each of their keywords takes.

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "proto/runtime/files.h"

namespace tandem {

enum class Draft { k3, k4, k6, k7, k2019OrLater };

// The draft that `$schema` names. Without it, or for one that is unknown, the latest.
Draft DraftOf(const Json& root);

enum class KeywordShape {
  kAnnotation,  // It constrains nothing, as is so of every unknown keyword.
  kAnyValue,
  kBoolean,
  kString,
  kList,
  kNumber,
  kCount,
  kTypes,
  kNames,
  kReference,
  kSchema,
  kSchemaList,
  kSchemaMap,
  kDefinitions,   // A map of schemas that apply only where they are referred to.
  kDependencies,  // A map whose entries are schemas or lists of names.
};

// `items` is a list of schemas if its value is a list, as before 2020-12.
KeywordShape ShapeOf(std::string_view keyword, const Json& value);

// What a value of this shape must be, if `value` is not. Empty if it is. Subschemas are not read.
std::string_view Malformation(KeywordShape shape, const Json& value);

// The JSON pointer of a member of the value at `pointer`.
std::string ChildPointer(std::string_view pointer, std::string_view key);

// `path` is the JSON pointer of the schema at fault.
absl::Status SchemaError(std::string_view path, std::string_view what);

}  // namespace tandem
