#include "router/sampling/grammar/parameters_to_ebnf.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "router/sampling/grammar/regex_to_ebnf.h"
#include "router/sampling/grammar/schema_keywords.h"
#include "router/sampling/grammar/schema_to_ebnf.h"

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

absl::Status AddVariants(const Json& root, const Json& schema, const std::string& path, int depth,
                         std::vector<Variant>& variants) {
  if (depth > kMaxBranchDepth) return SchemaError(path, "anyOf or oneOf is circular or too deep");
  ASSIGN_OR_RETURN(Json flat, Flatten(root, schema, path));
  if (flat.contains("anyOf") || flat.contains("oneOf")) {
    const std::string keyword = flat.contains("anyOf") ? "anyOf" : "oneOf";
    ASSIGN_OR_RETURN(const std::vector<Json> branches, Branches(root, flat, keyword, path));
    for (size_t i = 0; i < branches.size(); ++i) {
      RETURN_IF_ERROR(AddVariants(root, branches[i], absl::StrCat(path, "/", keyword, "/", i),
                                  depth + 1, variants));
    }
  } else if (flat.contains("enum")) {
    ASSIGN_OR_RETURN(const std::vector<Json> values, EnumValues(flat, path));
    std::map<std::string, Json> by_type;
    for (const Json& value : values) by_type[value.type_name()]["enum"].push_back(value);
    for (auto& [type, listed] : by_type) variants.push_back({type, std::move(listed)});
  } else {
    std::vector<std::string> types = TypesToGenerate(flat);
    if (types.empty()) types = {"string", "number", "boolean", "null", "array", "object"};
    for (const std::string& type : types) {
      flat["type"] = type;
      variants.push_back({type == "integer" ? "number" : type, flat});
    }
  }
  return absl::OkStatus();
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
  ParameterWriter(const Json& root, const Json& syntax, JsonRule json_rule)
      : root_(root), syntax_(syntax), json_rule_(json_rule) {}

  absl::StatusOr<std::string> Rules() {
    ASSIGN_OR_RETURN(const Json schema, Flatten(root_, root_, "#"));
    for (const auto& [keyword, value] : schema.items()) {
      if (keyword != "type" && keyword != "properties" && keyword != "required" &&
          keyword != "additionalProperties") {
        return SchemaError("#", keyword + " is not supported for this model's calls");
      }
    }
    const Json required = schema.value("required", Json::array());
    const bool named = !schema.value("properties", Json()).empty() || !required.empty();
    ASSIGN_OR_RETURN(const std::string parameters,
                     named ? DeclaredParameters(schema) : FreeParameters(schema));
    return absl::StrCat("root ::= ", parameters, required.empty() ? " | " + Literal("none") : "",
                        "\nbare ::= TagDispatch(loop_after_dispatch=false, excludes=(",
                        Literal("close"), ",))");
  }

 private:
  std::string Literal(const char* field) const {
    return EbnfLiteral(syntax_[field].get<std::string>());
  }

  std::string BeforeValue(const std::string& type) const { return syntax_["before_value"][type]; }
  bool shows_types() const { return BeforeValue("string") != BeforeValue("null"); }

  // The parameters that the schema declares. As in JSON, they come in its order, and no others do.
  absl::StatusOr<std::string> DeclaredParameters(const Json& schema) {
    Json properties = schema.value("properties", Json::object());
    const auto required = schema.value("required", std::vector<std::string>());
    for (const std::string& key : required) {
      properties.emplace(key, schema.value("additionalProperties", Json(true)));
    }
    std::string sequence = R"("")";
    for (const auto& [key, property] : properties.items()) {
      const bool is_required = std::ranges::count(required, key) > 0;
      if (property == false && !is_required) continue;
      const std::string path = "#/properties/" + key;
      const std::string spelled = syntax_["escaped_keys"] == true
                                      ? absl::StrReplaceAll(key, {{"&", "&amp;"}, {"\"", "&quot;"}})
                                      : key;
      if (spelled.size() > kMaxKeyBytes ||
          spelled.find_first_of({'<', '\n', BeforeValue("string").front()}) != spelled.npos) {
        return SchemaError(path, "this model's calls cannot spell the property's name");
      }
      ASSIGN_OR_RETURN(const std::string parameter,
                       Parameter(EbnfLiteral(spelled), property, path));
      absl::StrAppend(&sequence, " ", parameter, is_required ? "" : "?");
    }
    return sequence;
  }

  // Parameters whose keys the model chooses. An empty list of properties asks for none.
  absl::StatusOr<std::string> FreeParameters(const Json& schema) {
    const Json values = schema.value("additionalProperties", Json(!schema.contains("properties")));
    if (values == false) return R"("")";
    ASSIGN_OR_RETURN(const std::string parameter,
                     Parameter(R"([^<>"&\n\ud800-\udfff]+)", values, "#/additionalProperties"));
    return parameter + "*";
  }

  absl::StatusOr<std::string> Parameter(const std::string& key, const Json& schema,
                                        const std::string& path) {
    ASSIGN_OR_RETURN(const Json flat, Flatten(root_, schema, path));
    std::vector<Variant> variants;
    if (flat.empty() && !shows_types()) {
      variants.push_back({"string", Json::object()});  // Whatever it reads as is allowed.
    } else {
      RETURN_IF_ERROR(AddVariants(root_, flat, path, 0, variants));
    }
    const std::string ambiguous = shows_types() ? "" : AmbiguousStarts(variants);
    std::vector<std::string> choices;
    for (const Variant& variant : variants) {
      ASSIGN_OR_RETURN(const std::string value, variant.type == "string"
                                                    ? BareString(variant.schema, ambiguous, path)
                                                    : NonStringValue(variant, path));
      choices.push_back(absl::StrCat(EbnfLiteral(BeforeValue(variant.type)), " (", value, ")"));
    }
    return absl::StrCat("(", Literal("before_key"), " ", key, " (", absl::StrJoin(choices, " | "),
                        ") ", Literal("after_value"), ")");
  }

  absl::StatusOr<std::string> NonStringValue(const Variant& variant, const std::string& path) {
    ASSIGN_OR_RETURN(std::string rule, json_rule_(variant.schema, path));
    if (syntax_["python_literals"] == false || variant.restricted()) return rule;
    if (variant.type == "boolean") rule += R"( | "True" | "False")";
    if (variant.type == "null") rule += R"( | "None")";
    return rule;
  }

  absl::StatusOr<std::string> BareString(const Json& schema, const std::string& ambiguous,
                                         const std::string& path) const {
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
    ASSIGN_OR_RETURN(const std::optional<std::string> restricted, BareStringToEbnf(schema, path));
    if (restricted) return *restricted;
    if (ambiguous.empty()) return "bare";
    // `bare` would not see a `close` that began before it.
    const std::string listed = absl::StrReplaceAll(ambiguous, {{"-", "\\-"}, {"[", "\\["}});
    return absl::StrCat(R"("" | ([^<\ud800-\udfff)", listed,
                        R"(] | "<" [^</|\ud800-\udfff]) bare)");
  }

  const Json& root_;
  const Json& syntax_;
  JsonRule json_rule_;
};

}  // namespace

absl::StatusOr<std::string> ParametersToEbnf(const Json& schema, const Json& syntax) {
  return EbnfAroundJson(schema, [&](JsonRule json_rule) {
    return ParameterWriter(schema, syntax, json_rule).Rules();
  });
}

}  // namespace tandem
