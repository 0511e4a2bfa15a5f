#include "router/api/dialect/constraint_reader.h"

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"

namespace tandem {
namespace {

constexpr char kAnyObjectSchema[] = R"({"type":"object","additionalProperties":true})";

// The schema that `format` asks for, unless it is plain text. With the type json_schema, the schema
// is a member of `holder`.
std::optional<std::string> ReadResponseFormat(const JsonField& format, const JsonField& holder) {
  if (!format.present()) return std::nullopt;
  const JsonField type = format["type"].Required();
  const std::optional<std::string> name = type.String();
  if (name == "json_schema") return holder["schema"].Required().ObjectText();
  if (name == "json_object") return format["schema"].ObjectText().value_or(kAnyObjectSchema);
  if (name != "text") type.Expected("text, json_object or json_schema");
  return std::nullopt;
}

// An object, or a string that holds one.
std::optional<std::string> ReadSchema(const JsonField& field) {
  return field.present() && field.json().is_string() ? field.String() : field.ObjectText();
}

// A regular expression that matches exactly the strings of a list.
std::optional<std::string> ReadChoices(const JsonField& field) {
  if (!field.present()) return std::nullopt;
  if (field.json().empty()) field.Expected("a list of at least one string");
  std::string regex;
  const char* separator = "";
  field.ForEachItem([&](const JsonField& choice) {
    regex += std::exchange(separator, "|");
    for (const char c : choice.String().value_or("")) {
      if (absl::ascii_ispunct(c)) regex += '\\';
      regex += c;
    }
  });
  return regex;
}

class ConstraintReader {
 public:
  ConstraintReader(v1::GenerateRequest& request, FieldNames& names)
      : request_(request), names_(names) {}

  void SetSchema(const JsonField& field, std::optional<std::string> schema) {
    if (schema) Claim(field, "json_schema").set_json_schema(*std::move(schema));
  }
  void SetRegex(const JsonField& field, std::optional<std::string> regex) {
    if (regex) Claim(field, "regex").set_regex(*std::move(regex));
  }
  // llama.cpp's clients send an empty grammar for none.
  void ReadGrammar(const JsonField& field) {
    std::string grammar = field.String().value_or("");
    if (!grammar.empty()) Claim(field, "grammar").set_grammar(std::move(grammar));
  }

  // vLLM has the same four kinds in structured_outputs and, after "guided_", in the body.
  void ReadVllmKinds(const JsonField& holder, std::string_view prefix) {
    const auto member = [&](const char* name) { return holder[absl::StrCat(prefix, name)]; };
    SetSchema(member("json"), ReadSchema(member("json")));
    SetRegex(member("regex"), member("regex").String());
    SetRegex(member("choice"), ReadChoices(member("choice")));
    ReadGrammar(member("grammar"));
    if (member("json_object").Bool() == true) SetSchema(member("json_object"), kAnyObjectSchema);
  }

 private:
  v1::Constraint& Claim(const JsonField& field, const char* kind) {
    const auto [first, is_first] = names_.try_emplace("constraint", field.path());
    if (!is_first) field.Fail(absl::StrCat("cannot be combined with ", first->second));
    names_[kind] = field.path();
    return *request_.mutable_constraint();
  }

  v1::GenerateRequest& request_;
  FieldNames& names_;
};

// Every other member of structured_outputs changes the grammar, unless it is off.
void RefuseOtherOptions(const JsonField& options) {
  options.ForEachMember([](const std::string& name, const JsonField& value) {
    for (const char* known : {"json", "regex", "choice", "grammar", "json_object", "_backend",
                              "_backend_was_auto", "disable_fallback"}) {
      if (name == known) return;
    }
    if (!value.present() || value.json() == false) return;
    value.Fail("is not supported; give one of json, regex, choice, grammar and json_object");
  });
}

}  // namespace

void ReadConstraint(const JsonField& body, v1::GenerateRequest& request, FieldNames& names) {
  ConstraintReader reader(request, names);
  const JsonField format = body["response_format"];
  reader.SetSchema(format, ReadResponseFormat(format, format["json_schema"]));
  reader.SetSchema(body["json_schema"], ReadSchema(body["json_schema"]));
  reader.SetRegex(body["regex"], body["regex"].String());
  reader.ReadGrammar(body["grammar"]);
  reader.ReadGrammar(body["ebnf"]);
  reader.ReadVllmKinds(body, "guided_");
  reader.ReadVllmKinds(body["structured_outputs"], "");
  RefuseOtherOptions(body["structured_outputs"]);
}

void ReadOutputFormat(const JsonField& format, v1::GenerateRequest& request, FieldNames& names) {
  ConstraintReader(request, names).SetSchema(format, ReadResponseFormat(format, format));
}

}  // namespace tandem
