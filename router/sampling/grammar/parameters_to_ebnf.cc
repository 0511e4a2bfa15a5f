#include "router/sampling/grammar/parameters_to_ebnf.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "router/sampling/grammar/regex_to_ebnf.h"
#include "router/sampling/grammar/schema_strings.h"

namespace tandem {
namespace {

constexpr int kMaxBranchDepth = 32;
constexpr size_t kMaxKeyBytes = 512;

// The values of one JSON type that a schema allows.
struct Variant {
  std::string type;
  Json schema;  // With its $ref and allOf merged in.

  bool restricted() const { return schema.size() > schema.count("type"); }
};

// Adds nothing for the branches that are unsatisfiable, and fails if all are.
absl::Status AddVariants(SchemaMerger& merger, const Json& schema, const std::string& path,
                         int depth, std::vector<Variant>& variants) {
  if (depth > kMaxBranchDepth) return SchemaError(path, "anyOf or oneOf is circular or too deep");
  ASSIGN_OR_RETURN(Json flat, merger.Flatten(schema, path));
  if (flat.contains("enum")) {
    ASSIGN_OR_RETURN(const Json values, merger.EnumValues(flat, path));
    std::map<std::string, Json> by_type;
    for (const Json& value : values) by_type[value.type_name()]["enum"].push_back(value);
    for (auto& [type, listed] : by_type) variants.push_back({type, std::move(listed)});
  } else if (flat.contains("anyOf") || flat.contains("oneOf")) {
    const std::string keyword = flat.contains("anyOf") ? "anyOf" : "oneOf";
    ASSIGN_OR_RETURN(const std::vector<Json> branches, merger.Branches(flat, keyword, path));
    const size_t before = variants.size();
    absl::Status status;
    for (size_t i = 0; i < branches.size(); ++i) {
      status = AddVariants(merger, branches[i], absl::StrCat(path, "/", keyword, "/", i), depth + 1,
                           variants);
      if (!IsUnsatisfiable(status)) {
        RETURN_IF_ERROR(status);
      }
    }
    if (variants.size() == before) return status;
  } else {
    ASSIGN_OR_RETURN(flat, merger.Simplify(std::move(flat), path));
    std::vector<std::string> types = TypesToGenerate(flat);
    if (types.empty()) types = {"string", "number", "boolean", "null", "array", "object"};
    for (const std::string& type : types) {
      flat["type"] = type;
      variants.push_back({type == "integer" ? "number" : type, flat});
    }
  }
  return absl::OkStatus();
}

// Joins the EBNF that `write` gives for each of `variants`, but for those that are unsatisfiable.
absl::StatusOr<std::string> AnyVariant(
    const std::vector<Variant>& variants,
    absl::FunctionRef<absl::StatusOr<std::string>(const Variant&)> write) {
  std::vector<std::string> choices;
  absl::Status status;
  for (const Variant& variant : variants) {
    absl::StatusOr<std::string> choice = write(variant);
    status = choice.status();
    if (!IsUnsatisfiable(status)) {
      RETURN_IF_ERROR(status);
    }
    if (choice.ok()) choices.push_back(*std::move(choice));
  }
  if (choices.empty()) return status;
  return absl::StrJoin(choices, " | ");
}

// What a bare string may not begin with, or it could be read as a value that `variants` forbid.
std::string AmbiguousStarts(const std::vector<Variant>& variants) {
  std::string starts;
  for (const Variant& variant : variants) {
    if (variant.type == "array") starts += '[';
    if (variant.type == "object") starts += '{';
    if (variant.type == "number" && variant.restricted()) starts += "-0123456789";
    if (variant.type == "boolean" && variant.restricted()) starts += "tfTF";
  }
  return starts;
}

class ParameterWriter {
 public:
  ParameterWriter(const Json& syntax, SchemaMerger& merger, SchemaTranslator& translator,
                  JsonRules& rules)
      : syntax_(syntax), merger_(merger), translator_(translator), rules_(rules) {}

  absl::StatusOr<int> Rule() {
    std::vector<Variant> variants;
    RETURN_IF_ERROR(AddVariants(merger_, merger_.Target("#"), "#", 0, variants));
    ASSIGN_OR_RETURN(std::string body, AnyVariant(variants, [&](const Variant& variant) {
                       return Parameters(variant.schema);
                     }));
    return rules_.Add({std::move(body)});
  }

 private:
  std::string Literal(const char* field) const {
    return EbnfLiteral(syntax_[field].get<std::string>());
  }

  std::string BeforeValue(const std::string& type) const { return syntax_["before_value"][type]; }
  bool shows_types() const { return BeforeValue("string") != BeforeValue("null"); }

  // A rule for any text up to what ends a value.
  std::string AnyBareString() {
    return JsonRules::Name(rules_.Add({absl::StrCat(
        "TagDispatch(loop_after_dispatch=false, excludes=(", Literal("close"), ",))")}));
  }

  absl::StatusOr<std::string> Parameters(const Json& schema) {
    const std::vector<SchemaMerger::Property> properties = merger_.Properties(schema);
    ASSIGN_OR_RETURN(std::string parameters,
                     properties.empty() ? FreeParameters(schema) : DeclaredParameters(properties));
    if (std::ranges::any_of(properties, &SchemaMerger::Property::required)) return parameters;
    return absl::StrCat(parameters, " | ", Literal("none"));
  }

  // As in JSON, these come in the schema's order, and no others do.
  absl::StatusOr<std::string> DeclaredParameters(
      const std::vector<SchemaMerger::Property>& properties) {
    std::string sequence = R"("")";
    for (const auto& [key, property, required] : properties) {
      const std::string path = ChildPointer("#/properties", key);
      const std::string spelled = syntax_["escaped_keys"] == true
                                      ? absl::StrReplaceAll(key, {{"&", "&amp;"}, {"\"", "&quot;"}})
                                      : key;
      const absl::StatusOr<std::string> parameter = Parameter(EbnfLiteral(spelled), property, path);
      if (!required && IsUnsatisfiable(parameter.status())) continue;
      RETURN_IF_ERROR(parameter.status());
      if (spelled.size() > kMaxKeyBytes ||
          spelled.find_first_of({'<', '\n', BeforeValue("string").front()}) != spelled.npos) {
        return SchemaError(path, "this model's calls cannot spell the property's name");
      }
      absl::StrAppend(&sequence, " ", *parameter, required ? "" : "?");
    }
    return sequence;
  }

  // Parameters whose keys the model chooses. An empty list of properties asks for none.
  absl::StatusOr<std::string> FreeParameters(const Json& schema) {
    const Json patterns = schema.value("patternProperties", Json::object());
    Json values = schema.value("additionalProperties", Json(!schema.contains("properties")));
    if (!patterns.empty())
      values = {{"anyOf", std::vector<Json>(patterns.begin(), patterns.end())}};
    const absl::StatusOr<std::string> parameter =
        Parameter(R"([^<>"&\n\ud800-\udfff]+)", values, "#/additionalProperties");
    if (IsUnsatisfiable(parameter.status())) return R"("")";
    RETURN_IF_ERROR(parameter.status());
    return *parameter + "*";
  }

  absl::StatusOr<std::string> Parameter(const std::string& key, const Json& schema,
                                        const std::string& path) {
    ASSIGN_OR_RETURN(const Json flat, merger_.Flatten(schema, path));
    std::vector<Variant> variants;
    if (flat.empty() && !shows_types()) {
      variants.push_back({"string", Json::object()});  // Whatever it reads as is allowed.
    } else {
      RETURN_IF_ERROR(AddVariants(merger_, flat, path, 0, variants));
    }
    const std::string ambiguous = shows_types() ? "" : AmbiguousStarts(variants);
    const auto write = [&](const Variant& variant) -> absl::StatusOr<std::string> {
      ASSIGN_OR_RETURN(const std::string value, variant.type == "string"
                                                    ? BareString(variant.schema, ambiguous, path)
                                                    : NonStringValue(variant, path));
      return absl::StrCat(EbnfLiteral(BeforeValue(variant.type)), " (", value, ")");
    };
    ASSIGN_OR_RETURN(const std::string values, AnyVariant(variants, write));
    // Tools share this rule where they have a parameter of the same type.
    const int rest = rules_.Add({absl::StrCat("(", values, ") ", Literal("after_value"))});
    return absl::StrCat("(", Literal("before_key"), " ", key, " ", JsonRules::Name(rest), ")");
  }

  absl::StatusOr<std::string> NonStringValue(const Variant& variant, const std::string& path) {
    ASSIGN_OR_RETURN(const int value, translator_.Value(variant.schema, path));
    std::string rule = JsonRules::Name(value);
    if (syntax_["python_literals"] == false || variant.restricted()) return rule;
    if (variant.type == "boolean") rule += R"( | "True" | "False")";
    if (variant.type == "null") rule += R"( | "None")";
    return rule;
  }

  absl::StatusOr<std::string> BareString(const Json& schema, const std::string& ambiguous,
                                         const std::string& path) {
    if (schema.contains("enum")) {
      std::vector<std::string> choices;
      for (const std::string value : schema["enum"]) {
        if (absl::StrContains(value, syntax_["close"].get<std::string>()) ||
            value.find_first_of(ambiguous) == 0) {
          return SchemaError(path, absl::StrCat("this model's calls cannot spell the string ",
                                                Json(value).dump(), " unambiguously"));
        }
        choices.push_back(EbnfLiteral(value));
      }
      return absl::StrJoin(choices, " | ");
    }
    ASSIGN_OR_RETURN(const Count length, ReadCount(schema, "Length", path));
    ASSIGN_OR_RETURN(const std::optional<std::string> restricted,
                     BareStringToEbnf(schema, length, path));
    if (restricted) return *restricted;
    if (ambiguous.empty()) return AnyBareString();
    // That rule would not see a `close` that began before it.
    const std::string listed = absl::StrReplaceAll(ambiguous, {{"-", "\\-"}, {"[", "\\["}});
    return absl::StrCat(R"("" | ([^<\ud800-\udfff)", listed, R"(] | "<" [^</|\ud800-\udfff]) )",
                        AnyBareString());
  }

  const Json& syntax_;
  SchemaMerger& merger_;
  SchemaTranslator& translator_;
  JsonRules& rules_;
};

}  // namespace

absl::StatusOr<int> ParametersToEbnf(const Json& syntax, SchemaMerger& merger,
                                     SchemaTranslator& translator, JsonRules& rules) {
  return ParameterWriter(syntax, merger, translator, rules).Rule();
}

}  // namespace tandem
