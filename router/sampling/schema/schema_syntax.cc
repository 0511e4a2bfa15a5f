#include "router/sampling/schema/schema_syntax.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

namespace tandem {
namespace {

bool IsTypeName(const Json& value) {
  constexpr std::array<std::string_view, 7> kTypes = {"null",   "boolean", "integer", "number",
                                                      "string", "array",   "object"};
  return value.is_string() && std::ranges::count(kTypes, value.get_ref<const std::string&>()) > 0;
}

bool IsListOf(const Json& value, bool (*test)(const Json&)) {
  return value.is_array() && std::ranges::all_of(value, test);
}

bool IsCount(const Json& value) {
  return value.is_number() && value >= 0 && value.get<double>() == std::floor(value.get<double>());
}

}  // namespace

Draft DraftOf(const Json& root) {
  const auto named = root.find("$schema");
  if (named == root.end() || !named->is_string()) return Draft::k2019OrLater;
  const auto is = [&](std::string_view number) {
    return absl::StrContains(named->get_ref<const std::string&>(),
                             absl::StrCat("json-schema.org/draft-", number));
  };
  if (is("03")) return Draft::k3;
  if (is("04")) return Draft::k4;
  if (is("06")) return Draft::k6;
  return is("07") ? Draft::k7 : Draft::k2019OrLater;
}

KeywordShape ShapeOf(std::string_view keyword, const Json& value) {
  using enum KeywordShape;
  static const auto* const shapes =
      new absl::flat_hash_map<std::string_view, KeywordShape>{{"$defs", kDefinitions},
                                                              {"$dynamicRef", kReference},
                                                              {"$recursiveRef", kReference},
                                                              {"$ref", kReference},
                                                              {"additionalItems", kSchema},
                                                              {"additionalProperties", kSchema},
                                                              {"allOf", kSchemaList},
                                                              {"anyOf", kSchemaList},
                                                              {"const", kAnyValue},
                                                              {"contains", kSchema},
                                                              {"definitions", kDefinitions},
                                                              {"dependencies", kDependencies},
                                                              {"dependentRequired", kDependencies},
                                                              {"dependentSchemas", kDependencies},
                                                              {"else", kSchema},
                                                              {"enum", kList},
                                                              {"exclusiveMaximum", kNumber},
                                                              {"exclusiveMinimum", kNumber},
                                                              {"format", kString},
                                                              {"if", kSchema},
                                                              {"items", kSchema},
                                                              {"maxContains", kCount},
                                                              {"maxItems", kCount},
                                                              {"maxLength", kCount},
                                                              {"maxProperties", kCount},
                                                              {"maximum", kNumber},
                                                              {"minContains", kCount},
                                                              {"minItems", kCount},
                                                              {"minLength", kCount},
                                                              {"minProperties", kCount},
                                                              {"minimum", kNumber},
                                                              {"multipleOf", kNumber},
                                                              {"not", kSchema},
                                                              {"oneOf", kSchemaList},
                                                              {"pattern", kString},
                                                              {"patternProperties", kSchemaMap},
                                                              {"prefixItems", kSchemaList},
                                                              {"properties", kSchemaMap},
                                                              {"propertyNames", kSchema},
                                                              {"required", kNames},
                                                              {"then", kSchema},
                                                              {"type", kTypes},
                                                              {"unevaluatedItems", kSchema},
                                                              {"unevaluatedProperties", kSchema},
                                                              {"uniqueItems", kBoolean}};
  if (keyword == "items" && value.is_array()) return kSchemaList;
  const auto found = shapes->find(keyword);
  if (found == shapes->end()) return kAnnotation;
  // Some generators write null for a keyword that they have no value for.
  return value.is_null() && found->second != kAnyValue ? kAnnotation : found->second;
}

std::string_view Malformation(KeywordShape shape, const Json& value) {
  using enum KeywordShape;
  switch (shape) {
    case kAnnotation:
    case kAnyValue:
    case kDefinitions:
      return "";
    case kBoolean:
      return value.is_boolean() ? "" : "true or false";
    case kString:
    case kReference:
      return value.is_string() ? "" : "a string";
    case kList:
    case kSchemaList:
      return value.is_array() ? "" : "a list";
    case kNumber:
      return value.is_number() ? "" : "a number";
    case kCount:
      return IsCount(value) ? "" : "a non-negative integer";
    case kTypes:
      if (IsTypeName(value) || (IsListOf(value, IsTypeName) && !value.empty())) return "";
      return "null, boolean, integer, number, string, array or object, or a list of them";
    case kNames:
      if (IsListOf(value, [](const Json& name) { return name.is_string(); })) return "";
      return "a list of strings";
    case kSchema:
      return value.is_object() || value.is_boolean() ? "" : "a schema";
    case kSchemaMap:
    case kDependencies:
      return value.is_object() ? "" : "an object";
  }
  return "";
}

std::string ChildPointer(std::string_view pointer, std::string_view key) {
  return absl::StrCat(pointer, "/", absl::StrReplaceAll(key, {{"~", "~0"}, {"/", "~1"}}));
}

absl::Status SchemaError(std::string_view path, std::string_view what) {
  return absl::InvalidArgumentError(absl::StrCat(what, " (at ", path, ")"));
}

}  // namespace tandem
