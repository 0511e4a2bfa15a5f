#include "router/sampling/grammar/schema_to_ebnf.h"

#include <json_schema_converter.h>  // XGrammar's, for its regular expressions of numeric ranges.

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/substitute.h"
#include "router/sampling/grammar/pattern_to_ebnf.h"
#include "router/sampling/grammar/regex_to_ebnf.h"
#include "router/sampling/grammar/schema_keywords.h"
#include "router/sampling/grammar/schema_scalars.h"
#include "router/sampling/grammar/string_lengths.h"

namespace tandem {
namespace {

constexpr int kMaxDepth = 200;
constexpr int64_t kMaxListedMultiples = 2000;
constexpr int64_t kMaxModulus = 1000;

// Whitespace and digits are limited so that a weak model cannot go on for ever. The lookaheads
// (=...) change no match; they let XGrammar rule tokens out while compiling and not at each step.
constexpr std::string_view kCommonRules = R"(
ws ::= ("" | " " | "\n" [ \t]{0,16}) (=["{}[\]0-9tfn\-])
string ::= "\"" string_rest
string_rest ::= ("\"" | [^\u0000-\u001f"\\\ud800-\udfff] string_rest | "\\" escape string_rest) (=[ \n,:}\]])
escape ::= ["\\/bfnrt] | "u" ([0-9a-cefA-CEF] [0-9a-fA-F] | [dD] [0-7] | [dD] [89abAB] [0-9a-fA-F] [0-9a-fA-F] "\\u" [dD] [c-fC-F]) [0-9a-fA-F] [0-9a-fA-F]
integer ::= "0" | "-"? [1-9] [0-9]{0,18}
number ::= "-"? ("0" | [1-9] [0-9]{0,18}) ("." [0-9]{1,17})? ([eE] [+\-]? [0-9]{1,2})?
member ::= string ":" " "? any
any ::= string | number | "true" | "false" | "null" | "[]" | "{}" | "[" ws any ("," ws any)* ws "]" | "{" ws member ("," ws member)* ws "}"
)";

// Like string_rest, but each escape is two bytes, which keeps a LengthCounter simple.
constexpr std::string_view kCountedRest =
    R"x( ("\"" | [^\u0000-\u001f"\\\ud800-\udfff] $0 | "\\" ["\\/bfnrt] $0) (=[ \n,:}\]]))x";

// Reads a pair of keywords such as minItems and maxItems.
absl::StatusOr<Count> ReadCount(const Json& schema, const std::string& noun,
                                const std::string& path) {
  const auto read = [&](const std::string& keyword, double otherwise) -> int64_t {
    return std::min<double>(schema.value(keyword, otherwise), Count::kUnbounded);
  };
  const Count count = {read("min" + noun, 0), read("max" + noun, Count::kUnbounded)};
  if (count.min == Count::kUnbounded) return SchemaError(path, "min" + noun + " is too large");
  if (count.min > count.max) {
    return SchemaError(path, absl::StrCat("unsatisfiable: min", noun, " ", count.min,
                                          " exceeds max", noun, " ", count.max));
  }
  return count;
}

class SchemaTranslator {
 public:
  explicit SchemaTranslator(const Json& root) : root_(root) {}

  absl::StatusOr<std::string> Translate() {
    ASSIGN_OR_RETURN(const int top, Reference("#", "#"));
    return Finish(absl::StrCat("root ::= ", Name(top)));
  }

  absl::StatusOr<std::string> RuleFor(const Json& schema, const std::string& path) {
    ASSIGN_OR_RETURN(const int rule, Value(schema, path));
    return Name(rule);
  }

  // Adds the rules made so far to `grammar`.
  absl::StatusOr<std::string> Finish(std::string grammar) {
    RETURN_IF_ERROR(CheckRecursionEnds());
    grammar += kCommonRules;
    for (size_t i = 0; i < rules_.size(); ++i) {
      absl::StrAppend(&grammar, Name(i), " ::= ", rules_[i].body, "\n");
    }
    for (const auto& [name, body] : string_rules_) {
      absl::StrAppend(&grammar, name, " ::= ", body, "\n");
    }
    return grammar;
  }

 private:
  struct Rule {
    std::string body;
    std::vector<int> needs;  // The rules that every match goes through.
    bool is_choice = false;  // If set, a match goes through only one of `needs`.
    Count length;            // What a LengthCounter will ask of a string here.
  };

  static std::string Name(int rule) { return absl::StrCat("r", rule); }

  // Equal bodies share a rule, since each rule costs passes over the vocabulary.
  int Add(Rule rule) {
    const auto [entry, added] = by_body_.emplace(rule.body, rules_.size());
    if (added) rules_.push_back(std::move(rule));
    return entry->second;
  }

  int Reserve() {
    rules_.emplace_back();
    return rules_.size() - 1;
  }

  absl::StatusOr<int> Choice(const std::vector<int>& rules, const std::string& path) {
    if (rules.size() == 1) return rules[0];
    Count length;
    for (const int rule : rules) {
      length = {std::max(length.min, rules_[rule].length.min),
                std::min(length.max, rules_[rule].length.max)};
    }
    if (length.min > length.max) {
      return SchemaError(path,
                         "the minLength of one branch must not exceed the maxLength of another");
    }
    const auto name = [](std::string* out, int rule) { *out += Name(rule); };
    return Add({absl::StrJoin(rules, " | ", name), rules, /*is_choice=*/true, length});
  }

  absl::Status CheckRecursionEnds() const {
    std::vector<bool> ends(rules_.size());
    const auto has_end = [&](int rule) -> bool { return ends[rule]; };
    for (bool changed = true; changed;) {
      changed = false;
      for (size_t i = 0; i < rules_.size(); ++i) {
        const Rule& rule = rules_[i];
        if (!ends[i] && (rule.is_choice ? std::ranges::any_of(rule.needs, has_end)
                                        : std::ranges::all_of(rule.needs, has_end))) {
          ends[i] = changed = true;
        }
      }
    }
    for (const auto& [reference, rule] : by_reference_) {
      if (!ends[rule]) return SchemaError(reference, "unsatisfiable: $ref recurses without end");
    }
    return absl::OkStatus();
  }

  absl::StatusOr<int> Reference(const std::string& reference, const std::string& path) {
    if (const auto known = by_reference_.find(reference); known != by_reference_.end()) {
      return known->second;
    }
    ASSIGN_OR_RETURN(const Json* target, Resolve(root_, reference, path));
    const int rule = by_reference_[reference] = Reserve();
    ASSIGN_OR_RETURN(const int value, Value(*target, reference));
    rules_[rule] = {.body = Name(value), .needs = {value}, .length = rules_[value].length};
    return rule;
  }

  absl::StatusOr<int> Value(const Json& schema, const std::string& path) {
    ASSIGN_OR_RETURN(const Json own, Constraints(schema, path));
    if (own.size() == 1 && own.contains("$ref")) return Reference(own["$ref"], path);
    ASSIGN_OR_RETURN(const Json flat, Flatten(root_, own, path));
    // Merging may lead back to the same constraints, which then recurse like a $ref.
    const auto [open, added] = open_.emplace(flat.dump(), std::nullopt);
    if (!added) {
      if (!open->second) by_reference_[path] = *(open->second = Reserve());
      return *open->second;
    }
    if (open_.size() > kMaxDepth) {
      return SchemaError(path, absl::StrCat("schemas are nested deeper than ", kMaxDepth));
    }
    ASSIGN_OR_RETURN(const int value, FlatValue(flat, path));
    if (open->second) rules_[*open->second] = {Name(value), {value}};
    open_.erase(open);
    return value;
  }

  absl::StatusOr<int> FlatValue(const Json& schema, const std::string& path) {
    if (schema.empty()) return Add({"any"});
    if (schema.contains("anyOf")) return ChoiceRule(schema, "anyOf", path);
    if (schema.contains("oneOf")) return ChoiceRule(schema, "oneOf", path);
    if (schema.contains("enum")) {
      ASSIGN_OR_RETURN(const std::vector<Json> values, EnumValues(schema, path));
      return Add({absl::StrJoin(values, " | ", [](std::string* out, const Json& value) {
        *out += EbnfLiteral(value.dump());
      })});
    }
    std::vector<int> choices;
    for (const std::string& type : TypesToGenerate(schema)) {
      ASSIGN_OR_RETURN(Rule rule, RuleForType(schema, type, path));
      choices.push_back(Add(std::move(rule)));
    }
    return Choice(choices, path);
  }

  absl::StatusOr<int> ChoiceRule(const Json& schema, const std::string& keyword,
                                 const std::string& path) {
    ASSIGN_OR_RETURN(const std::vector<Json> branches, Branches(root_, schema, keyword, path));
    std::vector<int> choices;
    for (size_t i = 0; i < branches.size(); ++i) {
      ASSIGN_OR_RETURN(const int rule,
                       Value(branches[i], absl::StrCat(path, "/", keyword, "/", i)));
      choices.push_back(rule);
    }
    return Choice(choices, path);
  }

  absl::StatusOr<Rule> RuleForType(const Json& schema, const std::string& type,
                                   const std::string& path) {
    if (type == "null") return Rule{R"("null")"};
    if (type == "boolean") return Rule{R"("true" | "false")"};
    if (type == "string") return String(schema, path);
    if (type == "array") return Array(schema, path);
    if (type == "object") {
      const bool named =
          !schema.value("properties", Json()).empty() || !schema.value("required", Json()).empty();
      return named ? ObjectWithProperties(schema, path) : ObjectWithFreeKeys(schema, path);
    }
    ASSIGN_OR_RETURN(std::string body, type == "integer" || schema.contains("multipleOf")
                                           ? IntegerExpression(schema, path)
                                           : NumberExpression(schema, path));
    return Rule{std::move(body)};
  }

  absl::StatusOr<Rule> String(const Json& schema, const std::string& path) {
    ASSIGN_OR_RETURN(const Count length, ReadCount(schema, "Length", path));
    ASSIGN_OR_RETURN(const StringPattern pattern, ReadPattern(schema, length, path));
    if (!pattern.regex.empty()) return PatternRule(pattern, length, path);
    if (length == Count()) return Rule{"string"};
    const std::string name = LengthRuleName({.length = length});
    string_rules_[name] = absl::Substitute(kCountedRest, name);
    return Rule{.body = R"("\"" )" + name, .length = length};
  }

  absl::StatusOr<Rule> PatternRule(const StringPattern& pattern, Count length,
                                   const std::string& path) {
    // Equal patterns get equal names, and so share their rules.
    const std::string key = absl::StrCat(length.min, " ", length.max, " ", pattern.regex);
    const int id = pattern_ids_.try_emplace(key, pattern_ids_.size()).first->second;
    absl::StatusOr<JsonStringRules> rules = JsonPatternToEbnf(pattern.regex, length, id);
    if (!rules.ok()) {
      return SchemaError(path, absl::StrCat(pattern.source, ": ", rules.status().message()));
    }
    string_rules_.merge(rules->bodies);
    return Rule{.body = R"("\"" )" + rules->start, .length = rules->counted};
  }

  absl::StatusOr<std::string> IntegerExpression(const Json& schema, const std::string& path) {
    int64_t low = -kIntegerLimit, high = kIntegerLimit;
    for (const auto& [keyword, bound] : schema.items()) {
      const bool exclusive = keyword.starts_with("exclusive");
      if (keyword.ends_with("inimum")) low = std::max(low, IntegerBound(bound, 1, exclusive));
      if (keyword.ends_with("aximum")) high = std::min(high, IntegerBound(bound, -1, exclusive));
    }
    if (low > high) return EmptyRange(path, "integer of up to 18 digits");
    const double multiple = schema.value("multipleOf", 1.0);
    if (multiple < 1 || multiple > 1e15 || multiple != std::floor(multiple)) {
      return SchemaError(path, "multipleOf must be a whole number from 1 to 1e15");
    }
    if (multiple > 1) return Multiples(multiple, low, high, path);
    if (low == -kIntegerLimit && high == kIntegerLimit) return "integer";
    return RegexToEbnf(xgrammar::GenerateRangeRegex(low, high));
  }

  absl::StatusOr<std::string> Multiples(int64_t step, int64_t low, int64_t high,
                                        const std::string& path) {
    if ((high - low) / step <= kMaxListedMultiples) {
      std::vector<std::string> values;
      for (int64_t value = low / step * step; value <= high; value += step) {
        if (value >= low) values.push_back(absl::StrCat("\"", value, "\""));
      }
      if (values.empty()) return EmptyRange(path, "multipleOf");
      return absl::StrJoin(values, " | ");
    }
    const bool all_signs = low == -kIntegerLimit;
    if (step > kMaxModulus || high != kIntegerLimit || (!all_signs && (low < 0 || low > step))) {
      return SchemaError(path, absl::StrCat("multipleOf needs a range of at most ",
                                            kMaxListedMultiples, " multiples, or a value up to ",
                                            kMaxModulus, " and no bound but a minimum of 0 or 1"));
    }
    // One rule for each remainder of the digits so far.
    const int first = rules_.size();
    const auto digits = [&](int64_t remainder, int from) {
      std::vector<std::string> choices;
      for (int digit = from; digit <= 9; ++digit) {
        choices.push_back(
            absl::StrCat("\"", digit, "\" ", Name(first + (remainder * 10 + digit) % step)));
      }
      return absl::StrJoin(choices, " | ");
    };
    for (int64_t remainder = 0; remainder < step; ++remainder) {
      rules_.push_back({digits(remainder, 0) + (remainder == 0 ? R"( | "")" : "")});
    }
    return absl::StrCat(low <= 0 ? R"("0" | )" : "", all_signs ? R"("-"? ()" : "(", digits(0, 1),
                        ")");
  }

  absl::StatusOr<Rule> Array(const Json& schema, const std::string& path) {
    ASSIGN_OR_RETURN(Count count, ReadCount(schema, "Items", path));
    const Json prefix = schema.value("prefixItems", Json::array());
    const Json rest = schema.value("items", Json(prefix.empty() || count.min > prefix.size()));
    if (rest == false) count.max = std::min<int64_t>(count.max, prefix.size());
    if (count.min > count.max) {
      return SchemaError(path, "unsatisfiable: minItems exceeds prefixItems, and items is false");
    }
    if (count.max == 0) return Rule{R"("[]")"};

    std::vector<int> head;
    for (int64_t i = 0; i < std::min<int64_t>(prefix.size(), count.max); ++i) {
      ASSIGN_OR_RETURN(const int item, Value(prefix[i], absl::StrCat(path, "/prefixItems/", i)));
      head.push_back(item);
    }
    Rule rule;
    std::string tail;
    if (count.max > head.size()) {
      ASSIGN_OR_RETURN(const int item, Value(rest, path + "/items"));
      if (head.empty()) head.push_back(item);
      const int64_t taken = head.size();
      if (count.min > taken) rule.needs.push_back(item);
      tail = EbnfRepeat(absl::StrCat(R"(("," ws )", Name(item), ")"), Remaining(count, taken));
    }
    for (int64_t i = head.size() - 1; i >= 0; --i) {
      if (i < count.min) rule.needs.push_back(head[i]);
      tail = absl::StrCat(i > 0 ? R"("," ws )" : "", Name(head[i]), " ", tail);
      if (i > 0 && i >= count.min) tail = Name(Add({absl::StrCat(tail, R"( | "")")}));
    }
    rule.body = Enclose("[", tail, "]", count.min == 0);
    return rule;
  }

  // An object that names its properties. They come in the schema's order, and no others do.
  absl::StatusOr<Rule> ObjectWithProperties(const Json& schema, const std::string& path) {
    for (const char* keyword : {"patternProperties", "propertyNames"}) {
      if (schema.contains(keyword)) {
        return SchemaError(
            path, absl::StrCat(keyword, " is not supported beside properties or required"));
      }
    }
    Json properties = schema.value("properties", Json::object());
    std::set<std::string> required;
    for (const std::string& name : schema.value("required", std::vector<std::string>())) {
      required.insert(name);
      if (!properties.contains(name))
        properties[name] = schema.value("additionalProperties", Json(true));
      if (properties[name] == false) {
        return SchemaError(
            path, absl::StrCat("unsatisfiable: the required property ", name, " is not allowed"));
      }
    }
    Rule rule;
    std::vector<std::pair<std::string, bool>> members;  // EBNF, and whether it is required.
    for (const auto& [name, property] : properties.items()) {
      if (property == false) continue;
      ASSIGN_OR_RETURN(const int value, Value(property, absl::StrCat(path, "/properties/", name)));
      if (required.contains(name)) rule.needs.push_back(value);
      members.emplace_back(
          absl::StrCat(EbnfLiteral(Json(name).dump() + ":"), R"( " "? )", Name(value)),
          required.contains(name));
    }
    ASSIGN_OR_RETURN(const Count count, ReadCount(schema, "Properties", path));
    if (count.min > std::max(required.size(), std::min<size_t>(members.size(), 1))) {
      return SchemaError(path,
                         "minProperties above 1 must not exceed the number of required properties");
    }
    if (count.max < members.size()) {
      return SchemaError(path, "maxProperties below the number of properties is not supported");
    }
    if (members.empty()) return Rule{R"("{}")"};

    // `from` matches one or more of the members from i on, and skips no required one.
    std::string from;
    bool later_required = false;
    for (auto member = members.rbegin(); member != members.rend(); ++member) {
      std::string body = member->first;
      if (!from.empty()) {
        absl::StrAppend(&body, later_required ? absl::StrCat(R"( "," ws )", from)
                                              : absl::StrCat(R"( ("" | "," ws )", from, ")"));
        if (!member->second) absl::StrAppend(&body, " | ", from);
      }
      from = Name(Add({body}));
      later_required |= member->second;
    }
    rule.body = Enclose("{", from, "}", required.empty() && count.min == 0);
    return rule;
  }

  // An object whose keys the model chooses.
  absl::StatusOr<Rule> ObjectWithFreeKeys(const Json& schema, const std::string& path) {
    ASSIGN_OR_RETURN(const Count count, ReadCount(schema, "Properties", path));
    if (count.min > 1)
      return SchemaError(path, "minProperties above 1 is not supported: keys may repeat");
    ASSIGN_OR_RETURN(Json keys, Flatten(root_, schema.value("propertyNames", Json(true)),
                                        path + "/propertyNames"));
    ASSIGN_OR_RETURN(keys, Merge(std::move(keys), {{"type", "string"}}, path + "/propertyNames"));
    // An empty list of properties, as for a tool without arguments, asks for an empty object.
    Json values =
        schema.value("additionalProperties", Json(!schema.contains("properties") || count.min > 0));
    std::string values_path = path + "/additionalProperties";
    if (const Json patterns = schema.value("patternProperties", Json()); !patterns.empty()) {
      if (patterns.size() > 1)
        return SchemaError(path, "patternProperties supports only one pattern");
      values_path = path + "/patternProperties";
      ASSIGN_OR_RETURN(keys,
                       Merge(std::move(keys), {{"pattern", patterns.begin().key()}}, values_path));
      values = patterns.front();
    }
    if (values == false || count.max == 0) {
      if (count.min > 0)
        return SchemaError(path, "unsatisfiable: minProperties is 1, but no property is allowed");
      return Rule{R"("{}")"};
    }
    ASSIGN_OR_RETURN(const int key, Value(keys, path + "/propertyNames"));
    ASSIGN_OR_RETURN(const int value, Value(values, values_path));
    const std::string member = Name(Add({absl::StrCat(Name(key), R"( ":" " "? )", Name(value))}));
    const std::string others = EbnfRepeat(R"(("," ws )" + member + ")", Remaining(count, 1));
    return Rule{Enclose("{", member + " " + others, "}", count.min == 0),
                count.min > 0 ? std::vector{value} : std::vector<int>()};
  }

  static Count Remaining(Count count, int64_t taken) {
    return {std::max<int64_t>(count.min - taken, 0),
            count.max == Count::kUnbounded ? count.max : count.max - taken};
  }

  static std::string Enclose(std::string_view open, std::string_view inside, std::string_view close,
                             bool may_be_empty) {
    return absl::StrCat("\"", open, "\" ws ", inside, " ws \"", close, "\"",
                        may_be_empty ? absl::StrCat(" | \"", open, close, "\"") : "");
  }

  const Json& root_;
  std::vector<Rule> rules_;
  std::map<std::string, std::string> string_rules_;  // Bodies by name.
  std::map<std::string, int> pattern_ids_;
  std::map<std::string, int> by_body_;
  std::map<std::string, int> by_reference_;
  // The constraints being translated, each with the rule that stands for it if it recurs.
  std::map<std::string, std::optional<int>> open_;
};

}  // namespace

absl::StatusOr<std::string> SchemaToEbnf(const Json& schema) {
  return SchemaTranslator(schema).Translate();
}

absl::StatusOr<std::string> EbnfAroundJson(
    const Json& root, absl::FunctionRef<absl::StatusOr<std::string>(JsonRule)> write) {
  SchemaTranslator translator(root);
  ASSIGN_OR_RETURN(std::string rules, write([&](const Json& schema, const std::string& path) {
                     return translator.RuleFor(schema, path);
                   }));
  return translator.Finish(std::move(rules));
}

absl::StatusOr<std::optional<std::string>> BareStringToEbnf(const Json& schema,
                                                            const std::string& path) {
  ASSIGN_OR_RETURN(const Count length, ReadCount(schema, "Length", path));
  ASSIGN_OR_RETURN(const StringPattern pattern, ReadPattern(schema, length, path));
  if (pattern.regex.empty()) {
    if (length.min == 0 && length.max == Count::kUnbounded) return std::nullopt;
    return EbnfRepeat(R"([^<\ud800-\udfff])", length);
  }
  const absl::StatusOr<std::string> expression = BarePatternToEbnf(pattern.regex, length);
  if (expression.ok()) return *expression;
  return SchemaError(path, absl::StrCat(pattern.source, ": ", expression.status().message()));
}

}  // namespace tandem
