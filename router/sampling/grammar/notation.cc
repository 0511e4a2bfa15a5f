#include "router/sampling/grammar/notation.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/substitute.h"
#include "router/sampling/grammar/regex_to_ebnf.h"
#include "router/sampling/grammar/schema_strings.h"

namespace tandem {
namespace {

class PlainJson : public Notation {
 public:
  std::string_view Space() const override { return "ws"; }
  std::string_view Gap() const override { return "gap"; }
  std::string AnyValue(JsonRules& /*rules*/) const override { return "any"; }

  absl::StatusOr<std::string> Literal(const Json& value,
                                      const std::string& /*path*/) const override {
    return EbnfLiteral(value.dump());
  }

  absl::StatusOr<JsonRules::Rule> String(const Json& schema, Count length, const std::string& path,
                                         JsonRules& rules) const override {
    return StringRule(schema, length, path, rules);
  }

  absl::StatusOr<std::string> Key(const std::string& name,
                                  const std::string& /*path*/) const override {
    return EbnfLiteral(Json(name).dump() + ":");
  }

  std::optional<std::string_view> AnyKey() const override { return std::nullopt; }
  void Order(std::vector<SchemaMerger::Property>& /*properties*/) const override {}
};

constexpr std::string_view kGemmaMark = R"(<|"|>)";
constexpr std::string_view kGemmaKey =
    R"([^\u0000-\u0020<:"{}[\],\ud800-\udfff] [^\u0000-\u001f<:"{}[\],\ud800-\udfff]*)";

absl::StatusOr<std::string> GemmaString(const std::string& text, const std::string& path) {
  if (!absl::StrContains(text, kGemmaMark)) return absl::StrCat(kGemmaMark, text, kGemmaMark);
  return SchemaError(path, absl::StrCat("this model's calls cannot spell ", Json(text).dump()));
}

// A key that could not be read back bare is written as a string.
absl::StatusOr<std::string> GemmaKey(const std::string& name, const std::string& path) {
  const bool is_bare = !name.empty() && !absl::ascii_isspace(name.front()) &&
                       name.find_first_of(R"(<:"]},)") == name.npos;
  ASSIGN_OR_RETURN(const std::string marked, GemmaString(name, path));
  return absl::StrCat(is_bare ? name : marked, ":");
}

absl::StatusOr<std::string> GemmaValue(const Json& value, const std::string& path) {
  if (value.is_string()) return GemmaString(value.get<std::string>(), path);
  if (!value.is_structured()) return value.dump();
  std::vector<std::string> items;
  for (const auto& [name, item] : value.items()) {
    std::string key;
    if (value.is_object()) {
      ASSIGN_OR_RETURN(key, GemmaKey(name, path));
    }
    ASSIGN_OR_RETURN(const std::string text, GemmaValue(item, path));
    items.push_back(key + text);
  }
  return absl::Substitute(value.is_object() ? "{$0}" : "[$0]", absl::StrJoin(items, ","));
}

class GemmaCalls : public Notation {
 public:
  std::string_view Space() const override { return ""; }
  std::string_view Gap() const override { return ""; }

  std::string AnyValue(JsonRules& rules) const override {
    const std::string scalars =
        BetweenMarks(AnyText(rules)) + R"( | number | "true" | "false" | "null")";
    const std::string arrays = R"("[]" | "[" gemma_any ("," gemma_any)* "]")";
    const std::string objects = R"("{}" | "{" gemma_member ("," gemma_member)* "}")";
    rules.AddNamed({{"gemma_any", absl::StrCat(scalars, " | ", arrays, " | ", objects)},
                    {"gemma_member", absl::StrCat(kGemmaKey, R"( ":" gemma_any)")}});
    return "gemma_any";
  }

  absl::StatusOr<std::string> Literal(const Json& value, const std::string& path) const override {
    ASSIGN_OR_RETURN(const std::string text, GemmaValue(value, path));
    return EbnfLiteral(text);
  }

  absl::StatusOr<JsonRules::Rule> String(const Json& schema, Count length, const std::string& path,
                                         JsonRules& rules) const override {
    // No counter follows such a string, and each character that a rule spells out costs a pass over
    // Gemma's large vocabulary. So longer limits are left to the check at the end.
    constexpr int64_t kMaxSpelledLength = 16;
    length.min = std::min(length.min, kMaxSpelledLength);
    if (length.max > kMaxSpelledLength) length.max = Count::kUnbounded;
    ASSIGN_OR_RETURN(const std::optional<std::string> restricted,
                     BareStringToEbnf(schema, length, path));
    return JsonRules::Rule{BetweenMarks(restricted ? *restricted : AnyText(rules))};
  }

  absl::StatusOr<std::string> Key(const std::string& name, const std::string& path) const override {
    ASSIGN_OR_RETURN(const std::string key, GemmaKey(name, path));
    return EbnfLiteral(key);
  }

  std::optional<std::string_view> AnyKey() const override { return kGemmaKey; }

  // As Jinja's dictsort orders them in the template.
  void Order(std::vector<SchemaMerger::Property>& properties) const override {
    std::ranges::stable_sort(properties, {}, [](const SchemaMerger::Property& property) {
      return absl::AsciiStrToLower(property.name);
    });
  }

 private:
  static std::string Mark() { return EbnfLiteral(std::string(kGemmaMark)); }

  static std::string BetweenMarks(std::string_view inside) {
    return absl::StrCat(Mark(), " (", inside, ") ", Mark());
  }

  static std::string AnyText(JsonRules& rules) {
    return JsonRules::Name(rules.Add(
        {absl::StrCat("TagDispatch(loop_after_dispatch=false, excludes=(", Mark(), ",))")}));
  }
};

}  // namespace

const Notation& JsonNotation() {
  static const PlainJson notation;
  return notation;
}

const Notation& GemmaNotation() {
  static const GemmaCalls notation;
  return notation;
}

}  // namespace tandem
