#include "router/sampling/grammar/schema_keywords.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace tandem {
namespace {

constexpr int kMaxMergeDepth = 32;

bool IsAmong(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

bool IsAnnotation(std::string_view keyword, bool at_root) {
  return keyword.starts_with("x-") ||
         (at_root && keyword == "$id") ||  // Deeper down, it would change what a $ref means.
         IsAmong(keyword, {"title", "description", "default", "examples", "example", "deprecated",
                           "readOnly", "writeOnly", "$comment", "$schema", "$defs", "definitions",
                           "discriminator", "contentMediaType", "contentEncoding"});
}

bool IsWhole(const Json& value) {
  return value.is_number() && value.get<double>() == std::floor(value.get<double>());
}

bool IsTypeName(const Json& value) {
  return value.is_string() &&
         IsAmong(value.get_ref<const std::string&>(),
                 {"null", "boolean", "integer", "number", "string", "array", "object"});
}

bool HasType(const Json& value, std::string_view type) {
  return type == "integer" ? IsWhole(value) : type == value.type_name();
}

absl::Status CheckKeyword(const std::string& keyword, const Json& value, const std::string& path) {
  const auto expect = [&](bool holds, std::string_view what) {
    return holds ? absl::OkStatus() : SchemaError(path, absl::StrCat(keyword, " must be ", what));
  };
  const auto all = [&](auto test) { return value.is_array() && std::ranges::all_of(value, test); };
  if (keyword == "const") return absl::OkStatus();
  if (keyword == "type") {
    return expect(IsTypeName(value) || (all(IsTypeName) && !value.empty()),
                  "null, boolean, integer, number, string, array or object, or a list of them");
  }
  if (IsAmong(keyword, {"$ref", "pattern", "format"})) return expect(value.is_string(), "a string");
  if (IsAmong(keyword,
              {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"})) {
    return expect(value.is_number(), "a number");
  }
  if (IsAmong(keyword, {"minLength", "maxLength", "minItems", "maxItems", "minProperties",
                        "maxProperties"})) {
    return expect(IsWhole(value) && value.get<double>() >= 0, "a non-negative integer");
  }
  if (IsAmong(keyword, {"enum", "anyOf", "oneOf", "allOf", "prefixItems"})) {
    return expect(value.is_array() && !value.empty(), "a list that is not empty");
  }
  if (IsAmong(keyword, {"properties", "patternProperties"}))
    return expect(value.is_object(), "an object");
  if (IsAmong(keyword, {"items", "additionalProperties", "propertyNames"})) {
    return expect(value.is_object() || value.is_boolean(),
                  keyword == "items" ? "a schema; a tuple takes prefixItems" : "a schema");
  }
  if (keyword == "required") {
    return expect(all([](const Json& name) { return name.is_string(); }), "a list of strings");
  }
  return SchemaError(path, absl::StrCat("the keyword ", keyword, " is not supported"));
}

// Equality as JSON Schema has it, which ignores the order of keys.
bool JsonEqual(const Json& a, const Json& b) {
  if (!a.is_structured() || !b.is_structured()) return a == b;
  return nlohmann::json(a) == nlohmann::json(b);
}

bool ListContains(const Json& list, const Json& value) {
  return std::ranges::any_of(list, [&](const Json& item) { return JsonEqual(item, value); });
}

Json CommonTypes(const Json& a, const Json& b) {
  Json common = Json::array();
  for (const std::string& x : DeclaredTypes(a)) {
    for (const std::string& y : DeclaredTypes(b)) {
      if (x == y) {
        common.push_back(x);
      } else if (IsAmong(x, {"integer", "number"}) && IsAmong(y, {"integer", "number"})) {
        common.push_back("integer");
      }
    }
  }
  return common;
}

// additionalProperties and items apply to what their own siblings leave, so a merge that brings
// them new siblings would loosen them.
absl::Status CheckSiblings(const Json& a, const Json& b, const std::string& path) {
  for (const auto& [rest, listed] : {std::pair{"additionalProperties", "properties"},
                                     {"additionalProperties", "patternProperties"},
                                     {"items", "prefixItems"}}) {
    if (a.contains(rest) && a[rest] != true && b.contains(listed) &&
        a.value(listed, Json()) != b[listed]) {
      return SchemaError(path, absl::StrCat(rest, " cannot be merged with the ", listed,
                                            " of an allOf, anyOf, oneOf or $ref"));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Json> FlattenAt(const Json& root, const Json& schema, const std::string& path,
                               int depth) {
  if (depth > kMaxMergeDepth) return SchemaError(path, "$ref or allOf is circular or too deep");
  ASSIGN_OR_RETURN(Json flat, Constraints(schema, path));
  const Json parts = flat.value("allOf", Json::array());
  flat.erase("allOf");
  if (flat.contains("$ref")) {
    const std::string reference = flat["$ref"];
    flat.erase("$ref");
    ASSIGN_OR_RETURN(const Json* target, Resolve(root, reference, path));
    ASSIGN_OR_RETURN(Json base, FlattenAt(root, *target, reference, depth + 1));
    ASSIGN_OR_RETURN(flat, Merge(std::move(base), flat, path));
  }
  for (size_t i = 0; i < parts.size(); ++i) {
    ASSIGN_OR_RETURN(const Json part,
                     FlattenAt(root, parts[i], absl::StrCat(path, "/allOf/", i), depth + 1));
    ASSIGN_OR_RETURN(flat, Merge(std::move(flat), part, path));
  }
  return flat;
}

bool Disjoint(const Json& a, const Json& b) {
  if (a.contains("enum")) {
    const std::vector<std::string> types = DeclaredTypes(b);
    return std::ranges::all_of(a["enum"], [&](const Json& value) {
      if (b.contains("enum")) return !ListContains(b["enum"], value);
      return !types.empty() &&
             std::ranges::none_of(types, [&](const auto& t) { return HasType(value, t); });
    });
  }
  if (b.contains("enum")) return Disjoint(b, a);
  return a.contains("type") && b.contains("type") && CommonTypes(a, b).empty();
}

// Finds a property that cannot have the same value in both schemas, if they can overlap only as
// objects.
absl::StatusOr<std::optional<std::string>> Discriminator(const Json& root, const Json& a,
                                                         const Json& b, const std::string& path) {
  if (CommonTypes(a, b) != Json::array({"object"}) || !a.contains("properties") ||
      !b.contains("properties")) {
    return std::nullopt;
  }
  for (const auto& [name, schema] : a["properties"].items()) {
    const Json other = b["properties"].value(name, Json(false));
    if (schema == false || other == false) continue;
    ASSIGN_OR_RETURN(const Json x, Flatten(root, schema, path));
    ASSIGN_OR_RETURN(const Json y, Flatten(root, other, path));
    if (Disjoint(x, y)) return name;
  }
  return std::nullopt;
}

// Proves that no value generated for one of the flattened `branches` of a oneOf matches another.
// A property that tells two objects apart becomes required.
absl::Status SeparateBranches(const Json& root, std::vector<Json>& branches,
                              const std::string& path) {
  for (size_t i = 0; i < branches.size(); ++i) {
    for (size_t j = 0; j < i; ++j) {
      if (Disjoint(branches[i], branches[j])) continue;
      ASSIGN_OR_RETURN(const auto name, Discriminator(root, branches[j], branches[i], path));
      if (!name) {
        return SchemaError(path, absl::StrCat("branches ", j, " and ", i,
                                              " of oneOf may overlap; "
                                              "give them a const property, or use anyOf"));
      }
      for (const size_t k : {i, j}) {
        if (!ListContains(branches[k]["required"], *name)) branches[k]["required"].push_back(*name);
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status SchemaError(std::string_view path, std::string_view what) {
  return absl::InvalidArgumentError(absl::StrCat(what, " (at ", path, ")"));
}

absl::StatusOr<Json> Constraints(const Json& schema, const std::string& path) {
  Json constraints = Json::object();
  if (schema == true) return constraints;
  if (schema == false) return SchemaError(path, "the schema false is unsatisfiable");
  if (!schema.is_object()) return SchemaError(path, "a schema must be an object or a boolean");
  for (const auto& [keyword, value] : schema.items()) {
    if (IsAnnotation(keyword, path == "#")) continue;
    if (IsAmong(keyword, {"uniqueItems", "nullable"}) && value == false) continue;
    RETURN_IF_ERROR(CheckKeyword(keyword, value, path));
    if (keyword != "const") constraints[keyword] = value;
  }
  if (!schema.contains("const")) return constraints;
  return Merge(std::move(constraints), {{"enum", Json::array({schema["const"]})}}, path);
}

absl::StatusOr<const Json*> Resolve(const Json& root, const std::string& reference,
                                    const std::string& path) {
  if (reference != "#" && !reference.starts_with("#/")) {
    return SchemaError(path, absl::StrCat("$ref must begin with #/, unlike ", reference));
  }
  std::string pointer;
  for (size_t i = 1; i < reference.size(); ++i) {
    std::string byte;
    const bool encoded =
        reference[i] == '%' && absl::HexStringToBytes(reference.substr(i + 1, 2), &byte);
    pointer += encoded ? byte : reference.substr(i, 1);
    if (encoded) i += 2;
  }
  try {
    return &root.at(Json::json_pointer(pointer));
  } catch (const Json::exception&) {
    return SchemaError(path, absl::StrCat("$ref ", reference, " points to nothing"));
  }
}

absl::StatusOr<Json> Flatten(const Json& root, const Json& schema, const std::string& path) {
  return FlattenAt(root, schema, path, 0);
}

absl::StatusOr<Json> Merge(Json a, const Json& b, const std::string& path) {
  RETURN_IF_ERROR(CheckSiblings(a, b, path));
  RETURN_IF_ERROR(CheckSiblings(b, a, path));
  for (const auto& [keyword, value] : b.items()) {
    if (!a.contains(keyword)) a[keyword] = value;
    Json& own = a[keyword];
    if (own == value) continue;
    if (keyword == "type" || keyword == "enum") {
      Json common = keyword == "type" ? CommonTypes(a, b) : Json::array();
      if (keyword == "enum") {
        for (const Json& item : own) {
          if (ListContains(value, item)) common.push_back(item);
        }
      }
      if (common.empty()) {
        return SchemaError(path, absl::StrCat("unsatisfiable: no value has both the ", keyword, " ",
                                              own.dump(), " and ", value.dump()));
      }
      own = std::move(common);
    } else if (keyword == "required") {
      own.insert(own.end(), value.begin(), value.end());
    } else if (keyword == "properties") {
      for (const auto& [name, schema] : value.items()) {
        Json both = own.contains(name) ? Json{{"allOf", Json::array({own[name], schema})}} : schema;
        own[name] = std::move(both);
      }
    } else if (keyword.starts_with("min") || keyword == "exclusiveMinimum") {
      if (value > own) own = value;
    } else if (keyword.starts_with("max") || keyword == "exclusiveMaximum") {
      if (value < own) own = value;
    } else {
      return SchemaError(path, absl::StrCat(keyword,
                                            " is given twice, through allOf, anyOf, oneOf "
                                            "or $ref, and cannot be merged"));
    }
  }
  return a;
}

std::vector<std::string> DeclaredTypes(const Json& constraints) {
  if (!constraints.contains("type")) return {};
  const Json& type = constraints["type"];
  if (type.is_string()) return {type.get<std::string>()};
  return type.get<std::vector<std::string>>();
}

std::vector<std::string> TypesToGenerate(const Json& schema) {
  std::vector<std::string> declared = DeclaredTypes(schema);
  if (!declared.empty()) return declared;
  std::set<std::string> implied;
  for (const auto& [keyword, value] : schema.items()) {
    if (keyword.ends_with("tems")) {
      implied.insert("array");
    } else if (keyword.ends_with("Length") || keyword == "pattern" || keyword == "format") {
      implied.insert("string");
    } else if (keyword.ends_with("imum") || keyword == "multipleOf") {
      implied.insert("number");
    } else {
      implied.insert("object");
    }
  }
  return {implied.begin(), implied.end()};
}

absl::StatusOr<std::vector<Json>> EnumValues(const Json& constraints, const std::string& path) {
  std::vector<Json> values(constraints["enum"].begin(), constraints["enum"].end());
  const auto length = [](const Json& text) {
    return std::ranges::count_if(text.get_ref<const std::string&>(),
                                 [](char c) { return (c & 0xC0) != 0x80; });
  };
  for (const auto& [keyword, limit] : constraints.items()) {
    if (keyword == "enum") continue;
    bool understood = true;
    std::erase_if(values, [&](const Json& value) {
      if (keyword == "type") {
        return std::ranges::none_of(DeclaredTypes(constraints),
                                    [&](const auto& t) { return HasType(value, t); });
      }
      if (keyword == "minimum") return value.is_number() && value < limit;
      if (keyword == "maximum") return value.is_number() && value > limit;
      if (keyword == "exclusiveMinimum") return value.is_number() && value <= limit;
      if (keyword == "exclusiveMaximum") return value.is_number() && value >= limit;
      if (keyword == "minLength") return value.is_string() && length(value) < limit.get<double>();
      if (keyword == "maxLength") return value.is_string() && length(value) > limit.get<double>();
      understood = keyword == "format" && !value.is_string() && understood;
      return false;
    });
    if (!understood) {
      return SchemaError(path, absl::StrCat(keyword, " is not supported beside enum or const"));
    }
    if (values.empty()) {
      return SchemaError(path,
                         absl::StrCat("unsatisfiable: no value of enum or const meets ", keyword));
    }
  }
  return values;
}

absl::StatusOr<std::vector<Json>> Branches(const Json& root, const Json& constraints,
                                           const std::string& keyword, const std::string& path) {
  Json shared = constraints;
  shared.erase(keyword);
  std::vector<Json> branches(constraints[keyword].begin(), constraints[keyword].end());
  if (shared.empty() && keyword == "anyOf") return branches;
  for (size_t i = 0; i < branches.size(); ++i) {
    const std::string branch_path = absl::StrCat(path, "/", keyword, "/", i);
    ASSIGN_OR_RETURN(const Json flat, Flatten(root, branches[i], branch_path));
    ASSIGN_OR_RETURN(branches[i], Merge(shared, flat, branch_path));
  }
  if (keyword == "oneOf") {
    RETURN_IF_ERROR(SeparateBranches(root, branches, path));
  }
  return branches;
}

}  // namespace tandem
