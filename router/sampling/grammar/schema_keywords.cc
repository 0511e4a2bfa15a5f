#include "router/sampling/grammar/schema_keywords.h"

#include <algorithm>
#include <array>
#include <initializer_list>
#include <set>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "router/sampling/schema/json_values.h"

namespace tandem {
namespace {

constexpr int kMaxMergeDepth = 32;
constexpr int64_t kMaxFlattened = 100'000;   // Merging choices with choices multiplies them.
constexpr size_t kMaxComparedBranches = 64;  // Of a oneOf, since each pair is compared.
constexpr std::array kDependencyKeywords = {"dependencies", "dependentRequired",
                                            "dependentSchemas"};

bool IsAmong(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

// The keyword's value, or else null, over which a loop does nothing.
const Json& At(const Json& schema, std::string_view keyword) {
  static const Json none;
  const auto found = schema.find(keyword);
  return found == schema.end() ? none : *found;
}

bool AllowsAnything(const Json& schema) {
  return schema == true || (schema.is_object() && schema.empty());
}

// Compares as JSON Schema does, which ignores the order of keys.
bool ListContains(const Json& list, const Json& value) {
  return std::ranges::any_of(list, [&](const Json& item) {
    if (!item.is_structured() || !value.is_structured()) return item == value;
    return SortedJson(item) == SortedJson(value);
  });
}

// Joins two schemas by allOf or anyOf. No part comes twice, so that merging a recursive schema
// again and again arrives at a schema that was seen before.
Json Join(const char* keyword, const Json& a, const Json& b) {
  Json parts = Json::array();
  for (const Json* schema : {&a, &b}) {
    const bool is_joined = schema->size() == 1 && schema->contains(keyword);
    for (const Json& part : is_joined ? (*schema)[keyword] : Json::array({*schema})) {
      if (std::ranges::find(parts, part) == parts.end()) parts.push_back(part);
    }
  }
  return parts.size() == 1 ? parts[0] : Json{{keyword, std::move(parts)}};
}

Json Both(const Json& a, const Json& b) {
  if (a == false || AllowsAnything(b)) return a;
  if (b == false || AllowsAnything(a)) return b;
  return Join("allOf", a, b);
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

// `items` applies to what its own prefixItems leave.
void MergePrefixItems(Json& a, const Json& b) {
  const auto item = [](const Json& schema, size_t index) {
    const Json& prefix = At(schema, "prefixItems");
    return index < prefix.size() ? prefix[index] : schema.value("items", Json(true));
  };
  Json prefix = Json::array();
  for (size_t i = 0; i < std::max(At(a, "prefixItems").size(), At(b, "prefixItems").size()); ++i) {
    prefix.push_back(Both(item(a, i), item(b, i)));
  }
  if (!prefix.empty()) a["prefixItems"] = std::move(prefix);
}

// Adds to `own`, the value of `keyword`, what another schema's `value` asks for. Of two that cannot
// be merged, such as patterns, the first stays.
void MergeKeyword(const std::string& keyword, Json& own, const Json& value) {
  if (keyword == "required") {
    for (const Json& name : value) {
      if (!ListContains(own, name)) own.push_back(name);
    }
  } else if (IsAmong(keyword, {"items", "additionalProperties", "propertyNames"})) {
    own = Both(own, value);
  } else if (keyword == "patternProperties" || keyword.starts_with("dependen")) {
    for (const auto& [key, schema] : value.items()) {
      own[key] = Both(own.value(key, Json(true)), schema);
    }
  } else if (keyword == "anyOf" || keyword == "oneOf") {
    for (Json& branch : own) branch = Both(branch, {{keyword, value}});
  } else if (keyword == "not") {
    own = Join("anyOf", own, value);
  } else if (keyword.starts_with("min") || keyword == "exclusiveMinimum") {
    if (value > own) own = value;
  } else if (keyword.starts_with("max") || keyword == "exclusiveMaximum") {
    if (value < own) own = value;
  }
}

bool Disjoint(const Json& a, const Json& b) {
  if (a.contains("enum")) {
    const std::vector<std::string> types = DeclaredTypes(b);
    return std::ranges::all_of(a["enum"], [&](const Json& value) {
      if (b.contains("enum")) return !ListContains(b["enum"], value);
      return !types.empty() && std::ranges::none_of(types, [&](const std::string& type) {
        return HasType(SortedJson(value), type);
      });
    });
  }
  if (b.contains("enum")) return Disjoint(b, a);
  return a.contains("type") && b.contains("type") && CommonTypes(a, b).empty();
}

// Whether a schema is one that Exclude can keep values from.
bool HasOnlyTypeAndRequired(const Json& schema) {
  return schema.is_object() && schema.size() == schema.count("type") + schema.count("required");
}

// Narrows `constraints` so that no value matches `excluded`, where a type or a property can be
// ruled out for that. Returns false if no value is left.
bool Exclude(Json& constraints, const Json& excluded) {
  if (AllowsAnything(excluded)) return false;
  if (excluded.size() == 1 && excluded.contains("anyOf")) {
    return std::ranges::all_of(excluded["anyOf"],
                               [&](const Json& branch) { return Exclude(constraints, branch); });
  }
  if (!HasOnlyTypeAndRequired(excluded)) return true;
  if (excluded.contains("required")) {
    Json missing = Json::array();
    for (const Json& name : excluded["required"]) {
      if (!ListContains(At(constraints, "required"), name)) missing.push_back(name);
    }
    if (missing.size() == 1 && At(constraints, "properties").contains(missing[0])) {
      constraints["properties"][missing[0].get<std::string>()] = false;
    }
    return true;
  }
  std::vector<std::string> types = TypesToGenerate(constraints);
  if (types.empty()) types = {"string", "number", "boolean", "null", "array", "object"};
  for (const std::string& type : DeclaredTypes(excluded)) {
    std::erase(types, type);
    if (type == "number") std::erase(types, "integer");
  }
  constraints["type"] = types;
  return !types.empty();
}

}  // namespace

absl::Status Unsatisfiable(std::string_view path, std::string_view why) {
  return absl::FailedPreconditionError(
      SchemaError(path, absl::StrCat("unsatisfiable: ", why)).message());
}

bool IsUnsatisfiable(const absl::Status& status) { return absl::IsFailedPrecondition(status); }

std::vector<std::string> DeclaredTypes(const Json& constraints) {
  const Json& type = At(constraints, "type");  // Iterating over a string gives the string itself.
  return {type.begin(), type.end()};
}

std::vector<std::string> TypesToGenerate(const Json& constraints) {
  std::vector<std::string> declared = DeclaredTypes(constraints);
  if (!declared.empty()) return declared;
  std::set<std::string> implied;
  for (const auto& [keyword, value] : constraints.items()) {
    if (keyword.ends_with("tems") || keyword.ends_with("ontains")) {
      implied.insert("array");
    } else if (keyword.ends_with("Length") || keyword.starts_with("content") ||
               keyword == "pattern" || keyword == "format") {
      implied.insert("string");
    } else if (keyword.ends_with("imum") || keyword == "multipleOf") {
      implied.insert("number");
    } else if (!IsAmong(keyword, {"not", "if", "then", "else"})) {
      implied.insert("object");
    }
  }
  return {implied.begin(), implied.end()};
}

absl::StatusOr<Json> SchemaMerger::Flatten(const Json& schema, const std::string& path, int depth) {
  if (schema == true) return Json::object();
  if (schema == false) return Unsatisfiable(path, "the schema is false");
  if (depth > kMaxMergeDepth) return SchemaError(path, "$ref or allOf is circular or too deep");
  if (++flattened_ > kMaxFlattened) {
    return SchemaError(path, absl::StrCat("allOf, anyOf and oneOf multiply to more than ",
                                          kMaxFlattened, " schemas; nest fewer of them"));
  }
  Json flat = schema;
  for (const char* keyword : {"$ref", "allOf", "const"}) flat.erase(keyword);
  if (schema.contains("const")) {
    ASSIGN_OR_RETURN(flat,
                     Merge(std::move(flat), {{"enum", Json::array({schema["const"]})}}, path));
  }
  if (schema.contains("$ref")) {
    const std::string reference = schema["$ref"];
    ASSIGN_OR_RETURN(Json base, Flatten(Target(reference), reference, depth + 1));
    ASSIGN_OR_RETURN(flat, Merge(std::move(base), flat, path));
  }
  const Json& parts = At(schema, "allOf");
  for (size_t i = 0; i < parts.size(); ++i) {
    ASSIGN_OR_RETURN(const Json part,
                     Flatten(parts[i], absl::StrCat(path, "/allOf/", i), depth + 1));
    ASSIGN_OR_RETURN(flat, Merge(std::move(flat), part, path));
  }
  return flat;
}

Json SchemaMerger::PropertySchema(const Json& constraints, const std::string& name) const {
  const Json& own = At(At(constraints, "properties"), name);
  bool is_declared = !own.is_null();
  Json schema = is_declared ? own : Json(true);
  for (const auto& [pattern, matched] : At(constraints, "patternProperties").items()) {
    if (!validator_.Matches(pattern, name)) continue;
    is_declared = true;
    schema = Both(schema, matched);
  }
  return is_declared ? schema : constraints.value("additionalProperties", Json(true));
}

// additionalProperties applies to what its own siblings leave, so each side gets its say on the
// other's properties.
void SchemaMerger::MergeProperties(Json& a, const Json& b) const {
  if (!a.contains("properties") && !b.contains("properties")) return;
  Json properties = Json::object();
  for (const Json* side : {&std::as_const(a), &b}) {
    for (const auto& [name, schema] : At(*side, "properties").items()) {
      if (properties.contains(name)) continue;
      properties[name] = Both(PropertySchema(a, name), PropertySchema(b, name));
    }
  }
  a["properties"] = std::move(properties);
}

absl::StatusOr<Json> SchemaMerger::Merge(Json a, const Json& b, const std::string& path) const {
  if (a.empty() || b.empty()) return a.empty() ? b : a;
  MergeProperties(a, b);
  MergePrefixItems(a, b);
  // Keywords that are read together come from one side.
  const bool has_condition = a.contains("if");
  const bool has_contains = a.contains("contains");
  for (const auto& [keyword, value] : b.items()) {
    if (has_condition && IsAmong(keyword, {"if", "then", "else"})) continue;
    if (has_contains && keyword.ends_with("ontains")) continue;
    if (!a.contains(keyword)) a[keyword] = value;
    Json& own = a[keyword];
    if (own == value) continue;
    if (keyword != "type" && keyword != "enum") {
      MergeKeyword(keyword, own, value);
      continue;
    }
    Json common = keyword == "type" ? CommonTypes(a, b) : Json::array();
    if (keyword == "enum") {
      for (const Json& item : own) {
        if (ListContains(value, item)) common.push_back(item);
      }
    }
    if (common.empty()) {
      return Unsatisfiable(path, absl::StrCat("no value has both the ", keyword, " ", own.dump(),
                                              " and ", value.dump()));
    }
    own = std::move(common);
  }
  return a;
}

// Finds a property that cannot have the same value in both schemas, if they can overlap only as
// objects. One that both require is preferred. Empty if there is none.
std::string SchemaMerger::Discriminator(const Json& a, const Json& b, const std::string& path) {
  std::string found;
  if (CommonTypes(a, b) != Json::array({"object"})) return found;
  for (const auto& [name, schema] : At(a, "properties").items()) {
    const Json& other = At(At(b, "properties"), name);
    if (other.is_null() || other == schema) continue;
    const absl::StatusOr<Json> x = Flatten(schema, path);
    const absl::StatusOr<Json> y = Flatten(other, path);
    if (!x.ok() || !y.ok() || !Disjoint(*x, *y)) continue;
    if (ListContains(At(a, "required"), name) && ListContains(At(b, "required"), name)) return name;
    if (found.empty()) found = name;
  }
  return found;
}

// Keeps the values of one branch of a oneOf from matching another, where that is simple. `own` has
// each branch's constraints, and `merged` has them with those beside the oneOf.
void SchemaMerger::SeparateBranches(const std::vector<Json>& own, std::vector<Json>& merged,
                                    const std::string& path) {
  const auto add = [](Json& constraints, const std::string& keyword, const Json& value) {
    if (!constraints.contains(keyword)) constraints[keyword] = value;
    MergeKeyword(keyword, constraints[keyword], value);
  };
  for (size_t i = 0; i < merged.size(); ++i) {
    for (size_t j = 0; j < i; ++j) {
      if (merged[i] == false || merged[j] == false || Disjoint(merged[i], merged[j])) continue;
      const std::string name = Discriminator(merged[j], merged[i], path);
      for (const auto& [one, other] : {std::pair{i, j}, {j, i}}) {
        if (!name.empty()) {
          add(merged[one], "required", Json::array({name}));
        } else if (HasOnlyTypeAndRequired(own[other])) {
          add(merged[one], "not", own[other]);
        }
      }
    }
  }
}

absl::StatusOr<std::vector<Json>> SchemaMerger::Branches(const Json& constraints,
                                                         const std::string& keyword,
                                                         const std::string& path) {
  Json shared = constraints;
  shared.erase(keyword);
  std::vector<Json> own(constraints[keyword].begin(), constraints[keyword].end());
  if (shared.empty() && keyword == "anyOf") return own;
  std::vector<Json> merged;
  for (size_t i = 0; i < own.size(); ++i) {
    const std::string branch_path = absl::StrCat(path, "/", keyword, "/", i);
    absl::StatusOr<Json> flat = Flatten(own[i], branch_path);
    if (flat.ok()) {
      own[i] = *std::move(flat);
      flat = Merge(shared, own[i], branch_path);
    }
    if (!flat.ok() && !IsUnsatisfiable(flat.status())) return flat.status();
    merged.push_back(std::move(flat).value_or(false));
  }
  if (keyword == "oneOf" && merged.size() <= kMaxComparedBranches) {
    SeparateBranches(own, merged, path);
  }
  return merged;
}

absl::StatusOr<Json> SchemaMerger::EnumValues(const Json& constraints,
                                              const std::string& path) const {
  Json others = constraints;
  others.erase("enum");
  Json values = validator_.Filter(constraints["enum"], others);
  if (!values.empty()) return values;
  return Unsatisfiable(path, "no value of enum or const meets the keywords beside it");
}

absl::StatusOr<Json> SchemaMerger::Simplify(Json constraints, const std::string& path) {
  // Merging a dependency may require more properties, so the list grows.
  for (size_t i = 0; i < At(constraints, "required").size(); ++i) {
    const std::string name = constraints["required"][i];
    for (const char* keyword : kDependencyKeywords) {
      const Json& dependency = At(At(constraints, keyword), name);
      if (dependency.is_null()) continue;
      ASSIGN_OR_RETURN(Json flat, Flatten(dependency, absl::StrCat(path, "/", keyword)));
      for (const char* choice : {"anyOf", "oneOf", "enum"}) flat.erase(choice);
      ASSIGN_OR_RETURN(constraints, Merge(std::move(constraints), flat, path));
    }
  }
  if (constraints.contains("contains")) {
    const Json least = constraints.value("minContains", Json(1));
    if (constraints.value("minItems", Json(0)) < least) constraints["minItems"] = least;
  }
  for (const auto& [unevaluated, rest] :
       {std::pair{"unevaluatedProperties", "additionalProperties"},
        {"unevaluatedItems", "items"}}) {
    if (constraints.contains(unevaluated) && !constraints.contains(rest) &&
        !constraints.contains("contains") && !constraints.contains("if")) {
      constraints[rest] = constraints.value(unevaluated, Json());
    }
  }
  if (constraints.contains("not") && !Exclude(constraints, constraints.value("not", Json()))) {
    return Unsatisfiable(path, "not, or another branch of oneOf, rules out every value");
  }
  return constraints;
}

std::vector<SchemaMerger::Property> SchemaMerger::Properties(const Json& constraints) const {
  const Json& listed = At(constraints, "required");
  const std::set<std::string> required(listed.begin(), listed.end());
  std::vector<Property> properties;
  std::set<std::string> seen;
  const auto add = [&](const std::string& name, const Json& also) {
    if (!seen.insert(name).second) return;
    const Json& names = At(constraints, "propertyNames");
    const bool allowed = names.is_null() || !validator_.Filter(Json::array({name}), names).empty();
    properties.push_back({name,
                          allowed ? Both(PropertySchema(constraints, name), also) : Json(false),
                          required.contains(name)});
  };
  for (const auto& [name, schema] : At(constraints, "properties").items()) add(name, true);
  for (const Json& name : listed) add(name, true);
  if (properties.empty()) return properties;

  // A property that only a condition asks for must be on offer, or that could never be met.
  const auto offer = [&](const Json& conditional) {
    const Json& reference = At(conditional, "$ref");
    const Json& schema = reference.is_null() ? conditional : Target(reference);
    for (const auto& [name, own] : At(schema, "properties").items()) add(name, own);
    for (const Json& name : At(schema, "required")) add(name, true);
  };
  offer(At(constraints, "then"));
  offer(At(constraints, "else"));
  for (const char* keyword : kDependencyKeywords) {
    for (const Json& dependency : At(constraints, keyword)) offer(dependency);
  }
  return properties;
}

}  // namespace tandem
