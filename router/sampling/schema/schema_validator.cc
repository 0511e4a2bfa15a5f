#include "router/sampling/schema/schema_validator.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "router/sampling/schema/json_values.h"
#include "router/sampling/schema/schema_formats.h"
#include "router/sampling/schema/schema_pattern.h"
#include "router/sampling/schema/schema_syntax.h"

namespace tandem {
namespace {

constexpr int kMaxNesting = 1024;  // Of schemas, following $ref. It bounds the stack.
// What is remembered costs more steps than it takes time, so that the budget bounds memory too.
constexpr int64_t kStepsToRememberVerdict = 16;
constexpr int64_t kStepsToRememberChild = 4;

const SortedJson* Member(const SortedJson& object, std::string_view key) {
  const auto found = object.find(key);
  return found == object.end() ? nullptr : &*found;
}

const std::string& TextOf(const SortedJson& value) { return value.get_ref<const std::string&>(); }

// The JSON pointer of `part` within `whole`.
std::optional<std::string> PointerTo(const SortedJson& part, const SortedJson& whole) {
  if (&part == &whole) return "";
  if (!whole.is_structured()) return std::nullopt;
  for (const auto& [key, child] : whole.items()) {
    if (const auto rest = PointerTo(part, child)) return ChildPointer("", key) + *rest;
  }
  return std::nullopt;
}

// Short and in ASCII, for a message.
std::string Abridged(const SortedJson& value) {
  constexpr size_t kMaxShown = 200;
  const std::string text = value.dump(-1, ' ', /*ensure_ascii=*/true);
  return text.size() > kMaxShown ? text.substr(0, kMaxShown) + "..." : text;
}

}  // namespace

struct SchemaValidator::Document {
  SortedJson schemas;
  absl::flat_hash_map<std::string, SchemaPattern> patterns;
  bool has_unevaluated = false;
  size_t bytes = 0;
};

// The check of one value.
class SchemaValidator::Run {
 public:
  struct Fault {
    std::string_view keyword;
    const SortedJson* argument = nullptr;  // The keyword's value, if it says what was wanted.
    const SortedJson* value = nullptr;
  };

  Run(const Document& document, StepBudget& budget) : document_(document), budget_(budget) {}

  // `keyword` is the one that applies `schema`, and gets the blame if that is `false`.
  bool Check(const SortedJson& schema, const SortedJson& value, std::string_view keyword) {
    if (nesting_ >= kMaxNesting) budget_.Exhaust();
    if (!budget_.Spend(1)) return false;
    if (schema.is_boolean()) return schema.get<bool>() || Blame({keyword, nullptr, &value});
    const size_t first_evaluated = evaluated_.size();
    ++nesting_;
    // Keys are sorted, so the two unevaluated keywords come after all those that evaluate.
    bool holds = true;
    for (auto entry = schema.begin(); holds && entry != schema.end(); ++entry) {
      holds = budget_.Spend(1) && Apply({entry.key(), *entry, schema, value, first_evaluated});
    }
    --nesting_;
    if (!holds) evaluated_.resize(first_evaluated);
    return holds;
  }

  // Why the last Check failed, unless the budget is exhausted.
  const Fault& fault() const { return fault_; }

 private:
  // One keyword of a schema, applied to a value.
  struct Use {
    const std::string& keyword;
    const SortedJson& argument;
    const SortedJson& schema;
    const SortedJson& value;
    size_t first_evaluated;  // From here on, `evaluated_` is this schema's.
  };
  struct Keyword {
    std::string_view type;  // The type of the values that it speaks of. Empty for all.
    bool (Run::*holds)(const Use&);
  };

  bool Apply(const Use& use) {
    static const auto* const keywords = new absl::flat_hash_map<std::string_view, Keyword>{
        {"$ref", {"", &Run::Reference}},
        {"additionalProperties", {"object", &Run::AdditionalProperties}},
        {"allOf", {"", &Run::AllOf}},
        {"anyOf", {"", &Run::AnyOf}},
        {"const", {"", &Run::Const}},
        {"contains", {"array", &Run::Contains}},
        {"contentEncoding", {"string", &Run::Content}},
        {"contentMediaType", {"string", &Run::Content}},
        {"dependencies", {"object", &Run::Dependencies}},
        {"dependentRequired", {"object", &Run::Dependencies}},
        {"dependentSchemas", {"object", &Run::Dependencies}},
        {"enum", {"", &Run::Enum}},
        {"exclusiveMaximum", {"number", &Run::Bound<std::less<>>}},
        {"exclusiveMinimum", {"number", &Run::Bound<std::greater<>>}},
        {"format", {"string", &Run::Format}},
        {"if", {"", &Run::If}},
        {"items", {"array", &Run::Items}},
        {"maxItems", {"array", &Run::Bound<std::less_equal<>>}},
        {"maxLength", {"string", &Run::Bound<std::less_equal<>>}},
        {"maxProperties", {"object", &Run::Bound<std::less_equal<>>}},
        {"maximum", {"number", &Run::Bound<std::less_equal<>>}},
        {"minItems", {"array", &Run::Bound<std::greater_equal<>>}},
        {"minLength", {"string", &Run::Bound<std::greater_equal<>>}},
        {"minProperties", {"object", &Run::Bound<std::greater_equal<>>}},
        {"minimum", {"number", &Run::Bound<std::greater_equal<>>}},
        {"multipleOf", {"number", &Run::MultipleOf}},
        {"not", {"", &Run::Not}},
        {"oneOf", {"", &Run::OneOf}},
        {"pattern", {"string", &Run::Pattern}},
        {"patternProperties", {"object", &Run::PatternProperties}},
        {"prefixItems", {"array", &Run::PrefixItems}},
        {"properties", {"object", &Run::Properties}},
        {"propertyNames", {"object", &Run::PropertyNames}},
        {"required", {"object", &Run::Required}},
        {"type", {"", &Run::Type}},
        {"unevaluatedItems", {"array", &Run::Unevaluated}},
        {"unevaluatedProperties", {"object", &Run::Unevaluated}},
        {"uniqueItems", {"array", &Run::UniqueItems}}};
    const auto found = keywords->find(use.keyword);
    if (found == keywords->end()) return true;  // Such as `then`, which `if` reads.
    const auto& [type, holds] = found->second;
    return (!type.empty() && type != use.value.type_name()) || (this->*holds)(use);
  }

  // These two return false.
  bool Blame(Fault fault) {
    fault_ = fault;
    return false;
  }
  bool Fail(const Use& use) { return Blame({use.keyword, &use.argument, &use.value}); }

  // Checks an item or a property's value, and notes it as evaluated.
  bool CheckChild(const SortedJson& schema, const SortedJson& child, const Use& use) {
    const size_t before = evaluated_.size();
    if (!Check(schema, child, use.keyword)) return false;
    evaluated_.resize(before);
    if (!document_.has_unevaluated) return true;
    evaluated_.push_back(&child);
    return budget_.Spend(kStepsToRememberChild);
  }

  // Charges for the look-up, whose time grows with the key.
  const SortedJson* Find(const SortedJson& object, const std::string& key) {
    return budget_.SpendOnBytes(key.size()) ? Member(object, key) : nullptr;
  }

  bool IsFound(const std::string& pattern, std::string_view text) {
    return budget_.SpendOnBytes(pattern.size()) &&
           document_.patterns.at(pattern).IsFoundIn(text, budget_);
  }

  bool Equals(const SortedJson& wanted, const SortedJson& value) {
    return budget_.Spend(StepsToCompare(wanted)) && wanted == value;
  }

  // Keywords for any value.

  // Remembers its verdicts, or each level of a recursive oneOf would multiply the work.
  bool Reference(const Use& use) {
    const SortedJson* target = Find(document_.schemas, TextOf(use.argument));
    if (target == nullptr) return false;
    if (!use.value.is_structured()) return Check(*target, use.value, use.keyword);
    const std::pair key(target, &use.value);
    if (const auto known = verdicts_.find(key); known != verdicts_.end()) {
      return !known->second || Blame(*known->second);
    }
    const bool holds = Check(*target, use.value, use.keyword);
    if (holds && document_.has_unevaluated) return true;  // What it evaluated is not kept.
    verdicts_[key] = holds ? std::nullopt : std::optional(fault_);
    return budget_.Spend(kStepsToRememberVerdict) && holds;
  }

  bool AllOf(const Use& use) {
    return std::ranges::all_of(
        use.argument, [&](const SortedJson& part) { return Check(part, use.value, use.keyword); });
  }

  // Counts the branches that hold, up to `enough`.
  size_t CountBranches(const Use& use, size_t enough) {
    size_t count = 0;
    for (const SortedJson& branch : use.argument) {
      if (Check(branch, use.value, use.keyword)) ++count;
      if (count == enough || budget_.exhausted()) break;
    }
    return count;
  }

  bool AnyOf(const Use& use) {
    const size_t enough = document_.has_unevaluated ? use.argument.size() : 1;
    return CountBranches(use, enough) > 0 || Fail(use);
  }

  bool OneOf(const Use& use) { return CountBranches(use, 2) == 1 || Fail(use); }

  bool Not(const Use& use) { return !Check(use.argument, use.value, use.keyword) || Fail(use); }

  bool If(const Use& use) {
    const std::string_view keyword = Check(use.argument, use.value, use.keyword) ? "then" : "else";
    const SortedJson* branch = Member(use.schema, keyword);
    return branch == nullptr || Check(*branch, use.value, keyword);
  }

  bool Const(const Use& use) { return Equals(use.argument, use.value) || Fail(use); }

  bool Enum(const Use& use) {
    for (const SortedJson& listed : use.argument) {
      if (Equals(listed, use.value)) return true;
      if (budget_.exhausted()) break;
    }
    return Fail(use);
  }

  bool Type(const Use& use) {
    // Iterating over a string gives the string itself.
    const auto has = [&](const SortedJson& type) {
      return budget_.Spend(1) && HasType(use.value, TextOf(type));
    };
    return std::ranges::any_of(use.argument, has) || Fail(use);
  }

  // Bounds a number, or the size of any other value.
  template <class Compare>
  bool Bound(const Use& use) {
    long double measure = use.value.size();
    if (use.value.is_number()) measure = ExactNumber(use.value);
    if (use.value.is_string()) {
      budget_.SpendOnBytes(TextOf(use.value).size());
      measure = StringLength(TextOf(use.value));
    }
    return Compare()(measure, ExactNumber(use.argument)) || Fail(use);
  }

  // Keywords for numbers and strings.

  bool MultipleOf(const Use& use) {
    constexpr int64_t kStepsToDivide = 8;
    return (budget_.Spend(kStepsToDivide) && IsMultiple(use.value, use.argument)) || Fail(use);
  }

  bool Pattern(const Use& use) {
    return IsFound(TextOf(use.argument), TextOf(use.value)) || Fail(use);
  }

  bool Format(const Use& use) {
    return HasFormat(TextOf(use.value), TextOf(use.argument), budget_) || Fail(use);
  }

  bool Content(const Use& use) {
    if (!budget_.Spend(TextOf(use.value).size() / 4)) return false;
    std::string content = TextOf(use.value);
    if (use.schema.contains("contentEncoding") &&
        !absl::Base64Unescape(TextOf(use.value), &content)) {
      return Fail(use);
    }
    return use.keyword == "contentEncoding" || SortedJson::accept(content) || Fail(use);
  }

  // Keywords for arrays.

  bool PrefixItems(const Use& use) {
    for (size_t i = 0; i < std::min(use.argument.size(), use.value.size()); ++i) {
      if (!CheckChild(use.argument[i], use.value[i], use)) return false;
    }
    return true;
  }

  bool Items(const Use& use) {
    const SortedJson* prefix = Member(use.schema, "prefixItems");
    for (size_t i = prefix != nullptr ? prefix->size() : 0; i < use.value.size(); ++i) {
      if (!CheckChild(use.argument, use.value[i], use)) return false;
    }
    return true;
  }

  bool Contains(const Use& use) {
    const auto count = static_cast<double>(std::ranges::count_if(
        use.value, [&](const SortedJson& item) { return CheckChild(use.argument, item, use); }));
    const SortedJson* least = Member(use.schema, "minContains");
    const SortedJson* most = Member(use.schema, "maxContains");
    if (least == nullptr && count == 0) return Fail(use);
    if (least != nullptr && *least > count) return Blame({"minContains", least, &use.value});
    return most == nullptr || *most >= count || Blame({"maxContains", most, &use.value});
  }

  bool UniqueItems(const Use& use) {
    if (!budget_.Spend(StepsToCompare(use.value) * std::bit_width(use.value.size()))) return false;
    std::vector<const SortedJson*> items;
    items.reserve(use.value.size());
    for (const SortedJson& item : use.value) items.push_back(&item);
    const auto is_less = [](const SortedJson* a, const SortedJson* b) { return IsLess(*a, *b); };
    std::ranges::sort(items, is_less);
    return std::ranges::adjacent_find(items, std::not_fn(is_less)) == items.end() || Fail(use);
  }

  // Keywords for objects.

  bool Properties(const Use& use) {
    for (auto member = use.value.begin(); member != use.value.end(); ++member) {
      const SortedJson* schema = Find(use.argument, member.key());
      if (schema != nullptr && !CheckChild(*schema, *member, use)) return false;
    }
    return true;
  }

  bool PatternProperties(const Use& use) {
    if (use.argument.empty()) return true;  // The loop would cost no steps.
    for (auto member = use.value.begin(); member != use.value.end(); ++member) {
      for (auto entry = use.argument.begin(); entry != use.argument.end(); ++entry) {
        if (IsFound(entry.key(), member.key()) && !CheckChild(*entry, *member, use)) return false;
        if (budget_.exhausted()) return false;
      }
    }
    return true;
  }

  bool IsDeclared(const SortedJson& schema, const std::string& name) {
    const SortedJson* properties = Member(schema, "properties");
    if (properties != nullptr && Find(*properties, name) != nullptr) return true;
    const SortedJson* patterns = Member(schema, "patternProperties");
    if (patterns == nullptr) return false;
    return std::ranges::any_of(patterns->get_ref<const SortedJson::object_t&>(),
                               [&](const auto& entry) { return IsFound(entry.first, name); });
  }

  bool AdditionalProperties(const Use& use) {
    for (auto member = use.value.begin(); member != use.value.end(); ++member) {
      if (IsDeclared(use.schema, member.key())) continue;
      if (!CheckChild(use.argument, *member, use)) return false;
    }
    return true;
  }

  bool PropertyNames(const Use& use) {
    for (auto member = use.value.begin(); member != use.value.end(); ++member) {
      const bool holds = budget_.SpendOnBytes(member.key().size()) &&
                         Check(use.argument, SortedJson(member.key()), use.keyword);
      if (!holds) return Blame({use.keyword, &use.argument, &*member});
    }
    return true;
  }

  bool Required(const Use& use) {
    for (const SortedJson& name : use.argument) {
      if (Find(use.value, TextOf(name)) == nullptr) return Blame({use.keyword, &name, &use.value});
    }
    return true;
  }

  bool Dependencies(const Use& use) {
    for (auto entry = use.argument.begin(); entry != use.argument.end(); ++entry) {
      if (Find(use.value, entry.key()) == nullptr) continue;
      if (!Check(*entry, use.value, use.keyword)) return Fail(use);
    }
    return true;
  }

  // For both items and properties.
  bool Unevaluated(const Use& use) {
    if (!budget_.Spend(evaluated_.size() - use.first_evaluated + use.value.size())) return false;
    const absl::flat_hash_set<const SortedJson*> evaluated(evaluated_.begin() + use.first_evaluated,
                                                           evaluated_.end());
    return std::ranges::all_of(use.value, [&](const SortedJson& child) {
      return evaluated.contains(&child) || CheckChild(use.argument, child, use);
    });
  }

  const Document& document_;
  StepBudget& budget_;
  int nesting_ = 0;
  Fault fault_;
  // The children of the value in hand that some schema which holds has checked.
  std::vector<const SortedJson*> evaluated_;
  // By schema and value.
  absl::flat_hash_map<std::pair<const SortedJson*, const SortedJson*>, std::optional<Fault>>
      verdicts_;
};

absl::StatusOr<SchemaValidator> SchemaValidator::Load(std::string_view document) {
  constexpr size_t kBytesPerByteOfText = 12;  // A generous estimate for parsed JSON.
  SortedJson parts = SortedJson::parse(document, nullptr, /*allow_exceptions=*/false);
  if (!parts.is_object()) return absl::InternalError("a serialized schema is not JSON");
  const auto loaded = std::make_shared<Document>();
  loaded->schemas = std::move(parts["schemas"]);
  loaded->has_unevaluated = parts["has_unevaluated"];
  loaded->bytes = kBytesPerByteOfText * document.size();
  for (const SortedJson& source : parts["patterns"]) {
    ASSIGN_OR_RETURN(SchemaPattern pattern, SchemaPattern::Compile(TextOf(source)));
    loaded->bytes += pattern.bytes();
    loaded->patterns.emplace(TextOf(source), std::move(pattern));
  }
  SchemaValidator validator;
  validator.document_ = loaded;
  return validator;
}

std::optional<std::string> SchemaValidator::FindFault(const Json& value, StepBudget& budget) const {
  const SortedJson sorted(value);
  Run run(*document_, budget);
  if (run.Check(document_->schemas.at("#"), sorted, "the schema false") || budget.exhausted()) {
    return std::nullopt;
  }
  const Run::Fault& fault = run.fault();
  const std::string pointer = PointerTo(*fault.value, sorted).value_or("");
  const std::string place = pointer.empty() ? "the top level" : Abridged(pointer);
  if (fault.argument == nullptr) return absl::StrCat(fault.keyword, " at ", place);
  return absl::StrCat(fault.keyword, " (", Abridged(*fault.argument), ") at ", place);
}

Json SchemaValidator::Filter(const Json& values, const Json& schema) const {
  const SortedJson sorted(schema);
  Json kept = Json::array();
  for (const Json& value : values) {
    StepBudget budget;
    if (Run(*document_, budget).Check(sorted, SortedJson(value), "") || budget.exhausted()) {
      kept.push_back(value);
    }
  }
  return kept;
}

bool SchemaValidator::Matches(const std::string& pattern, std::string_view text) const {
  StepBudget budget;
  return document_->patterns.at(pattern).IsFoundIn(text, budget);
}

size_t SchemaValidator::bytes() const { return document_->bytes; }

}  // namespace tandem
