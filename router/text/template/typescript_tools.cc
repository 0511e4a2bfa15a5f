#include "router/text/template/typescript_tools.h"

#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "router/text/json_nesting.h"

namespace tandem {
namespace {

using SortedJson = nlohmann::json;  // Kimi's tokenizer sorts all keys first.

// Thrown for a schema that has no TypeScript form. So are the library's own errors, for a keyword
// whose value is of the wrong type.
struct NoTypeScriptForm {};

// A string as it is, and another scalar as Python prints it.
std::string AsPythonPrints(const SortedJson& value) {
  if (value.is_string()) return value.get<std::string>();
  if (value.is_boolean()) return value.get<bool>() ? "True" : "False";
  if (value.is_structured()) throw NoTypeScriptForm();
  return value.is_null() ? "None" : value.dump();
}

const SortedJson& KeywordOf(const SortedJson& schema, const char* keyword) {
  static const SortedJson kMissing;
  const auto found = schema.find(keyword);
  return found == schema.end() ? kMissing : *found;
}

// The description of a schema or a function as whole lines of comment.
std::string DescriptionComment(const SortedJson& owner, const std::string& indent) {
  const SortedJson& description = KeywordOf(owner, "description");
  if (description.is_null()) return "";
  const auto& text = description.get_ref<const std::string&>();
  if (text.empty()) return "";
  std::string comment;
  for (const std::string_view line : absl::StrSplit(text, '\n')) {
    if (!line.empty()) absl::StrAppend(&comment, indent, "// ", line);
    comment += '\n';
  }
  return comment;
}

// The description of a schema, and a line with its limits.
std::string SchemaComment(const SortedJson& schema, const std::string& indent) {
  std::string comment = DescriptionComment(schema, indent);
  if (schema.contains("$ref") || schema.contains("anyOf") || schema.contains("enum"))
    return comment;
  const SortedJson& type = KeywordOf(schema, "type");
  std::vector<const char*> keywords;
  if (type == "string") keywords = {"maxLength", "minLength", "pattern"};
  if (type == "number" || type == "integer") keywords = {"maximum", "minimum"};
  if (type == "array") keywords = {"maxItems", "minItems"};
  std::vector<std::string> limits;
  for (const char* keyword : keywords) {
    if (!schema.contains(keyword)) continue;
    limits.push_back(absl::StrCat(keyword, ": ", AsPythonPrints(schema[keyword])));
  }
  if (!limits.empty()) absl::StrAppend(&comment, indent, "// ", absl::StrJoin(limits, ", "), "\n");
  return comment;
}

// One name in a list of types.
std::string ListedType(const SortedJson& name) {
  if (name == "integer") return "number";
  if (name == "object") return "{}";
  if (name == "array") return "Array<any>";
  if (name == "string" || name == "number" || name == "boolean" || name == "null") return name;
  throw NoTypeScriptForm();
}

// Writes the declaration of one function. `indent` is that of the line on which a type begins.
class FunctionDeclaration {
 public:
  explicit FunctionDeclaration(const SortedJson& function)
      : function_(function),
        parameters_(KeywordOf(function, "parameters")),
        definitions_(KeywordOf(parameters_, "$defs")) {}

  std::string Write() {
    std::string text;
    std::string argument = ObjectType(parameters_, "");
    if (refers_to_root_) {
      text = absl::StrCat("interface parameters ", Braces(Members(parameters_, kStep), ""), "\n");
      argument = "parameters";
    }
    for (const auto& [name, schema] : definitions_.items()) {
      absl::StrAppend(&text, DescriptionComment(schema, ""), "interface ", name, " ",
                      TypeOf(schema, ""), "\n");
    }
    return absl::StrCat(text, DescriptionComment(function_, ""), "type ",
                        function_.at("name").get<std::string>(), " = (_: ", argument,
                        ") => any;\n");
  }

 private:
  static constexpr char kStep[] = "  ";
  static constexpr size_t kMaxIndent = 24;  // Indents multiply the size of a description.

  static std::string Braces(const std::vector<std::string>& members, const std::string& indent) {
    if (members.empty()) return "{}";
    return absl::StrCat("{\n", absl::StrJoin(members, ",\n"), "\n", indent, "}");
  }

  std::string TypeOf(const SortedJson& schema, const std::string& indent) {
    if (indent.size() > kMaxIndent) throw NoTypeScriptForm();
    if (schema.is_boolean()) return schema.get<bool>() ? "any" : "null";
    if (schema == SortedJson::object()) return "any";
    if (schema.contains("$ref")) return ReferredName(schema["$ref"].get<std::string>());
    std::vector<std::string> choices;
    if (schema.contains("anyOf")) {
      for (const SortedJson& branch : schema["anyOf"]) choices.push_back(TypeOf(branch, indent));
    } else if (schema.contains("enum")) {
      for (const SortedJson& value : schema["enum"]) {
        const char* quote = value.is_string() ? "\"" : "";
        choices.push_back(absl::StrCat(quote, AsPythonPrints(value), quote));
      }
    } else if (const SortedJson& type = schema.at("type"); type.is_array()) {
      for (const SortedJson& name : type) choices.push_back(ListedType(name));
    } else if (type == "object") {
      return ObjectType(schema, indent);
    } else if (type == "array") {
      return ArrayType(KeywordOf(schema, "items"), indent);
    } else {
      return type == "integer" ? "number" : type.get<std::string>();
    }
    return absl::StrJoin(choices, " | ");
  }

  std::string ReferredName(const std::string& reference) {
    if (reference == "#") {
      refers_to_root_ = true;
      return "parameters";
    }
    std::string_view name = reference;
    if (!absl::ConsumePrefix(&name, "#/$defs/") || !definitions_.contains(name)) {
      throw NoTypeScriptForm();
    }
    return std::string(name);
  }

  std::string ArrayType(const SortedJson& items, const std::string& indent) {
    if (items.empty() || items == false) return "Array<any>";
    const std::string inner = indent + kStep;
    const std::string comment = SchemaComment(items, inner);
    if (comment.empty()) return absl::StrCat("Array<", TypeOf(items, indent), ">");
    return absl::StrCat("Array<\n", comment, inner, TypeOf(items, inner), "\n", indent, ">");
  }

  std::string ObjectType(const SortedJson& schema, const std::string& indent) {
    const std::string inner = indent + kStep;
    std::vector<std::string> members = Members(schema, inner);
    if (const SortedJson& others = KeywordOf(schema, "additionalProperties"); !others.is_null()) {
      members.push_back(
          absl::StrCat(inner, "[k: string]: ", others == false ? "never" : TypeOf(others, inner)));
    }
    return Braces(members, indent);
  }

  // The required properties, and then the others.
  std::vector<std::string> Members(const SortedJson& schema, const std::string& indent) {
    absl::flat_hash_set<std::string> required;
    for (const SortedJson& name : KeywordOf(schema, "required"))
      required.insert(name.get<std::string>());
    std::vector<std::string> members;
    for (const bool optional : {false, true}) {
      for (const auto& [name, property] : KeywordOf(schema, "properties").items()) {
        if (required.contains(name) == optional) continue;
        std::string member = SchemaComment(property, indent);
        if (const SortedJson& usual = KeywordOf(property, "default"); !usual.is_null()) {
          const std::string shown =
              usual.is_boolean() ? AsPythonPrints(usual) : WithPythonSpacing(usual.dump());
          absl::StrAppend(&member, indent, "// Default: ", shown, "\n");
        }
        absl::StrAppend(&member, indent, name, optional ? "?: " : ": ", TypeOf(property, indent));
        members.push_back(std::move(member));
      }
    }
    return members;
  }

  const SortedJson& function_;
  const SortedJson& parameters_;
  const SortedJson& definitions_;
  bool refers_to_root_ = false;
};

}  // namespace

std::optional<std::string> ToolsAsTypeScript(const Json& tools) {
  std::string text = "# Tools\n\n## functions\nnamespace functions {\n";
  try {
    for (const SortedJson& tool : SortedJson(tools))
      text += FunctionDeclaration(tool.at("function")).Write();
  } catch (const NoTypeScriptForm&) {
    return std::nullopt;
  } catch (const SortedJson::exception&) {
    return std::nullopt;
  }
  return text + "}\n";
}

}  // namespace tandem
