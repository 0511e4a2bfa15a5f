#include "router/sampling/grammar/schema_to_ebnf.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "router/sampling/grammar/regex_to_ebnf.h"
#include "router/sampling/grammar/schema_numbers.h"

namespace tandem {
namespace {

constexpr int kMaxDepth = 200;
constexpr int64_t kMaxCountingRules = 2000;  // For minProperties and maxProperties of one object.

std::string RuleName(int rule) { return JsonRules::Name(rule); }

Count Remaining(Count count, int64_t taken) {
  return {std::max<int64_t>(count.min - taken, 0),
          count.max == Count::kUnbounded ? count.max : count.max - taken};
}

}  // namespace

std::string SchemaTranslator::Comma() const {
  return absl::StrCat(R"("," )", notation_.Space(), " ");
}

// `count` matches of a rule with commas between them, and at least one.
std::string SchemaTranslator::CommaList(int rule, Count count) const {
  const std::string later = absl::StrCat("(", Comma(), RuleName(rule), ")");
  return absl::StrCat(RuleName(rule), " ", EbnfRepeat(later, Remaining(count, 1)));
}

std::string SchemaTranslator::Enclose(std::string_view open, std::string_view inside,
                                      std::string_view close, bool may_be_empty) const {
  const std::string_view space = notation_.Space();
  return absl::StrCat("\"", open, "\" ", space, " ", inside, " ", space, " \"", close, "\"",
                      may_be_empty ? absl::StrCat(" | \"", open, close, "\"") : "");
}

absl::StatusOr<Count> ReadCount(const Json& schema, const std::string& noun,
                                const std::string& path) {
  const auto read = [&](const std::string& keyword, double otherwise) -> int64_t {
    return std::min<double>(schema.value(keyword, otherwise), Count::kUnbounded);
  };
  const Count count = {read("min" + noun, 0), read("max" + noun, Count::kUnbounded)};
  if (count.min == Count::kUnbounded) return Unsatisfiable(path, "min" + noun + " is too large");
  if (count.min > count.max) {
    return Unsatisfiable(
        path, absl::StrCat("min", noun, " ", count.min, " exceeds max", noun, " ", count.max));
  }
  return count;
}

absl::Status SchemaTranslator::CheckRecursionEnds() {
  for (const auto& [rule, path] : recursive_) {
    if (!rules_.Ends(rule)) return Unsatisfiable(path, "$ref recurses without end");
  }
  return absl::OkStatus();
}

absl::StatusOr<int> SchemaTranslator::Reference(const std::string& reference) {
  if (const auto known = by_reference_.find(reference); known != by_reference_.end()) {
    return known->second;
  }
  const int rule = rules_.Reserve();
  recursive_[rule] = reference;
  absl::StatusOr<int>& known = by_reference_[reference] = rule;
  known = Value(merger_.Target(reference), reference);
  if (known.ok()) rules_.Define(rule, *known);
  return known;
}

absl::StatusOr<int> SchemaTranslator::Value(const Json& schema, const std::string& path) {
  if (schema.size() == 1 && schema.contains("$ref")) return Reference(schema["$ref"]);
  ASSIGN_OR_RETURN(const Json flat, merger_.Flatten(schema, path));
  std::string text = flat.dump();
  if (const auto done = done_.find(text); done != done_.end()) return done->second;
  if (open_.size() >= kMaxDepth) {
    return SchemaError(path, absl::StrCat("schemas are nested deeper than ", kMaxDepth));
  }
  // Merging may lead back to the same constraints, which then recurse like a $ref.
  const auto [open, added] = open_.emplace(text, std::nullopt);
  std::optional<int>& stand_in = open->second;
  if (!added) {
    if (!stand_in) stand_in = rules_.Reserve();
    recursive_.emplace(*stand_in, path);
    return *stand_in;
  }
  absl::StatusOr<int> value = FlatValue(flat, path);
  if (stand_in && value.ok()) rules_.Define(*stand_in, *value);
  open_.erase(open);
  done_.emplace(std::move(text), value);
  return value;
}

// Nothing if the schema is unsatisfiable.
absl::StatusOr<std::optional<int>> SchemaTranslator::ValueIfAny(const Json& schema,
                                                                const std::string& path) {
  const absl::StatusOr<int> value = Value(schema, path);
  if (IsUnsatisfiable(value.status())) return std::nullopt;
  return value;
}

absl::StatusOr<int> SchemaTranslator::FlatValue(const Json& flat, const std::string& path) {
  if (flat.contains("enum")) {
    ASSIGN_OR_RETURN(const Json values, merger_.EnumValues(flat, path));
    std::vector<std::string> literals;
    for (const Json& value : values) {
      ASSIGN_OR_RETURN(literals.emplace_back(), notation_.Literal(value, path));
    }
    return rules_.Add({absl::StrJoin(literals, " | ")});
  }
  std::vector<absl::StatusOr<int>> options;
  if (flat.contains("anyOf") || flat.contains("oneOf")) {
    const std::string keyword = flat.contains("anyOf") ? "anyOf" : "oneOf";
    ASSIGN_OR_RETURN(const std::vector<Json> branches, merger_.Branches(flat, keyword, path));
    for (size_t i = 0; i < branches.size(); ++i) {
      options.push_back(Value(branches[i], absl::StrCat(path, "/", keyword, "/", i)));
      if (!IsUnsatisfiable(options.back().status())) {
        RETURN_IF_ERROR(options.back().status());
      }
    }
    return Choice(options);
  }
  ASSIGN_OR_RETURN(const Json schema, merger_.Simplify(flat, path));
  for (const std::string& type : TypesToGenerate(schema)) {
    absl::StatusOr<Rule> rule = RuleForType(schema, type, path);
    if (rule.ok()) {
      options.emplace_back(rules_.Add(*std::move(rule)));
    } else {
      if (!IsUnsatisfiable(rule.status())) return rule.status();
      options.emplace_back(rule.status());
    }
  }
  if (options.empty()) return rules_.Add({notation_.AnyValue(rules_)});
  return Choice(options);
}

// A choice among those of `options` that are satisfiable.
absl::StatusOr<int> SchemaTranslator::Choice(const std::vector<absl::StatusOr<int>>& options) {
  Rule choice = {.is_choice = true};
  for (const absl::StatusOr<int>& option : options) {
    if (!option.ok() || std::ranges::count(choice.needs, *option) > 0) continue;
    absl::StrAppend(&choice.body, choice.needs.empty() ? "" : " | ", RuleName(*option));
    choice.needs.push_back(*option);
    const Count own = rules_[*option].length;
    choice.length = {std::max(choice.length.min, own.min), std::min(choice.length.max, own.max)};
  }
  if (choice.needs.empty()) return options.front();
  if (choice.needs.size() == 1) return choice.needs.front();
  if (counts_lengths_ && choice.length.min > choice.length.max) {
    return absl::AbortedError("the minLength of one branch exceeds the maxLength of another");
  }
  return rules_.Add(std::move(choice));
}

absl::StatusOr<JsonRules::Rule> SchemaTranslator::RuleForType(const Json& schema,
                                                              const std::string& type,
                                                              const std::string& path) {
  if (type == "null") return Rule{R"("null")"};
  if (type == "boolean") return Rule{R"("true" | "false")"};
  if (type == "array") return Array(schema, path);
  if (type == "object") return Object(schema, path);
  if (type == "string") {
    ASSIGN_OR_RETURN(const Count length, ReadCount(schema, "Length", path));
    return notation_.String(schema, counts_lengths_ ? length : Count(), path, rules_);
  }
  ASSIGN_OR_RETURN(std::string body, type == "integer" ? IntegerExpression(schema, path, rules_)
                                                       : NumberExpression(schema, path, rules_));
  return Rule{std::move(body)};
}

absl::StatusOr<JsonRules::Rule> SchemaTranslator::Array(const Json& schema,
                                                        const std::string& path) {
  ASSIGN_OR_RETURN(Count count, ReadCount(schema, "Items", path));
  const Json prefix = schema.value("prefixItems", Json::array());
  const Json rest = schema.value("items", Json(prefix.empty() || count.min > prefix.size()));
  // The rules of the prefix and then that of the rest, up to the first that is unsatisfiable.
  std::vector<int> items;
  for (int64_t i = 0; i <= prefix.size() && i < count.max; ++i) {
    ASSIGN_OR_RETURN(const std::optional<int> item,
                     i < prefix.size()
                         ? ValueIfAny(prefix[i], absl::StrCat(path, "/prefixItems/", i))
                         : ValueIfAny(rest, path + "/items"));
    if (item) {
      items.push_back(*item);
    } else {
      count.max = i;
    }
  }
  if (count.min > count.max) {
    return Unsatisfiable(path, "minItems exceeds the number of items that are allowed");
  }
  if (items.empty()) return Rule{R"("[]")"};

  Rule rule;
  std::string tail;
  for (int64_t i = items.size() - 1; i >= 0; --i) {
    if (i < count.min) rule.needs.push_back(items[i]);
    tail = i == prefix.size() ? CommaList(items[i], Remaining(count, i))
                              : absl::StrCat(RuleName(items[i]), " ", tail);
    if (i > 0) tail = absl::StrCat(Comma(), tail);
    if (i > 0 && i >= count.min) tail = RuleName(rules_.Add({absl::StrCat(tail, R"( | "")")}));
  }
  rule.body = Enclose("[", tail, "]", count.min == 0);
  return rule;
}

// The properties that the schema names come in the notation's order. Others follow only if it names
// none, has patternProperties, or asks for more.
absl::StatusOr<JsonRules::Rule> SchemaTranslator::Object(const Json& schema,
                                                         const std::string& path) {
  ASSIGN_OR_RETURN(const Count count, ReadCount(schema, "Properties", path));
  std::vector<SchemaMerger::Property> properties = merger_.Properties(schema);
  notation_.Order(properties);
  Rule rule;
  std::vector<Member> members;
  for (const auto& [name, property, required] : properties) {
    if (required && property == false) {
      return Unsatisfiable(path, absl::StrCat("the required property ", name, " is not allowed"));
    }
    const absl::StatusOr<int> value = Value(property, ChildPointer(path + "/properties", name));
    if (!required && IsUnsatisfiable(value.status())) continue;
    RETURN_IF_ERROR(value.status());
    if (required) rule.needs.push_back(*value);
    ASSIGN_OR_RETURN(const std::string key, notation_.Key(name, path));
    members.push_back({absl::StrCat(key, " ", notation_.Gap(), " ", RuleName(*value)), required});
  }
  const bool may_be_empty = rule.needs.empty() && count.min == 0;
  std::optional<int> free;
  if (properties.empty() || schema.contains("patternProperties") || count.min > members.size()) {
    ASSIGN_OR_RETURN(free, FreeMember(schema, Remaining(count, members.size()), path));
  }
  if (count.max < rule.needs.size() || (count.min > members.size() && !free)) {
    return Unsatisfiable(path, "minProperties or maxProperties does not fit the properties");
  }
  if (count.max == 0 || (members.empty() && !free)) return Rule{R"("{}")"};
  if (count.min > members.size()) rule.needs.push_back(*free);
  const std::string inside =
      members.empty() ? CommaList(*free, count) : MemberSequence(members, free, count);
  rule.body = Enclose("{", inside, "}", may_be_empty);
  return rule;
}

// The rule for a member whose key the model chooses, if there can be one. `count` of them are
// wanted.
absl::StatusOr<std::optional<int>> SchemaTranslator::FreeMember(const Json& schema, Count count,
                                                                const std::string& path) {
  std::vector<absl::StatusOr<int>> options;
  const auto add = [&](Json keys, const Json& values, const std::string& place) -> absl::Status {
    const bool is_any_key = !keys.contains("pattern") && !schema.contains("propertyNames");
    keys["allOf"].push_back(schema.value("propertyNames", Json(true)));
    ASSIGN_OR_RETURN(const std::optional<int> key, ValueIfAny(keys, path + "/propertyNames"));
    ASSIGN_OR_RETURN(const std::optional<int> value, ValueIfAny(values, place));
    if (!key || !value) return absl::OkStatus();
    const std::optional<std::string_view> any_key = notation_.AnyKey();
    const std::string spelled = is_any_key && any_key ? std::string(*any_key) : RuleName(*key);
    options.emplace_back(rules_.Add(
        {absl::StrCat(spelled, R"( ":" )", notation_.Gap(), " ", RuleName(*value)), {*value}}));
    return absl::OkStatus();
  };
  const Json patterns = schema.value("patternProperties", Json::object());
  for (const auto& [pattern, values] : patterns.items()) {
    RETURN_IF_ERROR(add({{"type", "string"}, {"pattern", pattern}}, values,
                        ChildPointer(path + "/patternProperties", pattern)));
  }
  if (options.empty()) {
    // An empty list of properties, as for a tool without arguments, asks for an empty object.
    const Json values =
        schema.value("additionalProperties", Json(!schema.contains("properties") || count.min > 0));
    RETURN_IF_ERROR(add({{"type", "string"}}, values, path + "/additionalProperties"));
  }
  if (options.empty()) return std::nullopt;
  return Choice(options);
}

// One or more of `members` in their order, with no required one left out, and then any matches of
// `free`. The rules count the members for `count`, unless that would take too many of them.
std::string SchemaTranslator::MemberSequence(const std::vector<Member>& members,
                                             std::optional<int> free, Count count) {
  const auto size = static_cast<int64_t>(members.size());
  if (!free && count.max >= size) count.max = Count::kUnbounded;
  if (count.min <= std::max<int64_t>(std::ranges::count(members, true, &Member::required), 1)) {
    count.min = 0;
  }
  // From here on, all numbers of members so far are alike.
  int64_t most_counted = std::min(size, count.max < Count::kUnbounded ? count.max : count.min);
  if (most_counted * size > kMaxCountingRules) {
    count = Count();
    most_counted = 0;
  }
  // from[n] matches one or more of the members from the one in hand on, where n came before them.
  // It is empty if nothing can follow there.
  std::vector<std::string> from(most_counted + 1);
  for (int64_t before = 0; free && before <= most_counted && before < count.max; ++before) {
    from[before] = RuleName(rules_.Add({CommaList(*free, Remaining(count, before))}));
  }
  bool later_required = false;
  for (auto member = members.rbegin(); member != members.rend(); ++member) {
    for (int64_t before = 0; before <= most_counted && before < count.max; ++before) {
      const std::string& rest = from[std::min(before + 1, most_counted)];
      const bool may_end = !later_required && before + 1 >= count.min;
      std::vector<std::string> choices;
      if (!rest.empty()) {
        const std::string more = Comma() + rest;
        choices.push_back(absl::StrCat(member->expression, " ",
                                       may_end ? absl::StrCat(R"(("" | )", more, ")") : more));
      } else if (may_end) {
        choices.push_back(member->expression);
      }
      if (!member->required && !from[before].empty()) choices.push_back(from[before]);
      from[before] = choices.empty() ? "" : RuleName(rules_.Add({absl::StrJoin(choices, " | ")}));
    }
    later_required |= member->required;
  }
  return from[0];
}

}  // namespace tandem
