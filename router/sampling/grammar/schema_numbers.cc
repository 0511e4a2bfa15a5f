#include "router/sampling/grammar/schema_numbers.h"

#include <json_schema_converter.h>  // XGrammar's, for its regular expressions of numeric ranges.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "router/sampling/grammar/regex_to_ebnf.h"
#include "router/sampling/grammar/schema_keywords.h"
#include "router/sampling/schema/json_values.h"

namespace tandem {
namespace {

constexpr int64_t kIntegerLimit = 999'999'999'999'999'999;
constexpr int64_t kExactInDouble = 999'999'999'999'999;  // It keeps any 15 digits.
constexpr int64_t kMaxScale = 1'000'000;                 // A bounded number has 6 decimals.
constexpr int64_t kMaxListedMultiples = 2000;
constexpr int64_t kMaxModulus = 1000;

absl::Status EmptyRange(const std::string& path, std::string_view what) {
  return Unsatisfiable(path, absl::StrCat("no ", what, " lies between minimum and maximum"));
}

// A multipleOf of units / scale, where the scale is a power of ten.
struct MultipleStep {
  int64_t units = 1;
  int64_t scale = 1;
};

// Nothing if the schema has none, or one that is too large or too fine.
std::optional<MultipleStep> ReadStep(const Json& schema) {
  if (!schema.contains("multipleOf")) return std::nullopt;
  const double step = schema["multipleOf"];
  for (int64_t scale = 1; scale <= kMaxScale && step * scale <= kExactInDouble; scale *= 10) {
    if (IsMultiple(step, 1.0 / scale)) return MultipleStep{std::llround(step * scale), scale};
  }
  return std::nullopt;
}

struct WholeRange {
  int64_t low;
  int64_t high;
};

// The integers within `limit` of zero that meet the schema's bounds once divided by `scale`.
WholeRange ReadRange(const Json& schema, int64_t scale, int64_t limit) {
  // The least (`sign` 1) or greatest (-1) of them that one bound allows, or one past the limit.
  const auto nearest = [&](const Json& bound, int sign, bool exclusive) -> int64_t {
    long double value = sign * bound.get<long double>() * scale;
    // Such as 0.07, which as a double is not quite seven hundredths.
    if (IsMultiple(SortedJson(bound), 1.0 / scale)) value = std::round(value);
    const long double least = exclusive ? std::floor(value) + 1 : std::ceil(value);
    return sign * std::clamp<long double>(least, -limit, limit + 1);
  };
  WholeRange range = {-limit, limit};
  for (const auto& [keyword, bound] : schema.items()) {
    const bool exclusive = keyword.starts_with("exclusive");
    if (keyword.ends_with("inimum")) range.low = std::max(range.low, nearest(bound, 1, exclusive));
    if (keyword.ends_with("aximum")) {
      range.high = std::min(range.high, nearest(bound, -1, exclusive));
    }
  }
  return range;
}

std::string WholeRangeExpression(WholeRange range) {
  return RegexToEbnf(xgrammar::GenerateRangeRegex(range.low, range.high)).value();
}

std::vector<int64_t> ListMultiples(int64_t step, WholeRange range) {
  std::vector<int64_t> multiples;
  for (int64_t value = range.low / step * step; value <= range.high; value += step) {
    if (value >= range.low) multiples.push_back(value);
  }
  return multiples;
}

// The multiples of `step` that have the signs of the range. There is a rule for each remainder of
// the digits so far.
std::string AnyMultiple(int64_t step, WholeRange range, JsonRules& rules) {
  const auto name = [&](int64_t remainder) {
    return absl::StrCat("multiple_", step, "_", remainder % step);
  };
  const auto digits = [&](int64_t remainder, int from) {
    std::vector<std::string> choices;
    for (int digit = from; digit <= 9; ++digit) {
      choices.push_back(absl::StrCat("\"", digit, "\" ", name(remainder * 10 + digit)));
    }
    return absl::StrJoin(choices, " | ");
  };
  for (int64_t remainder = 0; remainder < step; ++remainder) {
    rules.AddNamed({{name(remainder), digits(remainder, 0) + (remainder == 0 ? R"( | "")" : "")}});
  }
  const std::string_view sign = range.low >= 0 ? "" : range.high <= 0 ? R"("-" )" : R"("-"? )";
  return absl::StrCat(range.low <= 0 && range.high >= 0 ? R"("0" | )" : "", sign, "(", digits(0, 1),
                      ")");
}

// What may follow the whole part of the multiples in `range`, which share that part. Empty if there
// are none.
std::string Fractions(MultipleStep step, WholeRange range, JsonRules& rules) {
  std::vector<std::string> choices;
  for (const int64_t multiple : ListMultiples(step.units, range)) {
    const std::string digits = absl::StrCat(step.scale + multiple % step.scale).substr(1);
    if (multiple % step.scale == 0) choices.emplace_back(R"("")");
    // With any number of its trailing zeros.
    for (size_t size = digits.size(); size > 0; --size) {
      choices.push_back(absl::StrCat("\".", digits.substr(0, size), "\""));
      if (digits[size - 1] != '0') break;
    }
  }
  return choices.empty() ? "" : JsonRules::Name(rules.Add({absl::StrJoin(choices, " | ")}));
}

// Adds a choice after `sign` for the multiples in `range`, which is in units and not negative.
void AddFractionalMultiples(std::string_view sign, MultipleStep step, WholeRange range,
                            JsonRules& rules, std::vector<std::string>& choices) {
  const int64_t first = range.low / step.scale;
  const int64_t last = range.high / step.scale;
  for (int64_t whole = first; whole <= last && range.low <= range.high; ++whole) {
    const int64_t base = whole * step.scale;
    const std::string fractions = Fractions(
        step, {std::max(range.low, base), std::min(range.high, base + step.scale - 1)}, rules);
    if (fractions.empty()) continue;
    std::string wholes = absl::StrCat("\"", whole, "\"");
    // If the step divides 1, the whole parts between the first and the last have equal fractions.
    if (step.scale % step.units == 0 && whole > first && whole < last) {
      wholes = WholeRangeExpression({whole, last - 1});
      whole = last - 1;
    }
    choices.push_back(absl::StrCat(sign, wholes, " ", fractions));
  }
}

// Nothing if the multiples are too many to spell out.
std::optional<std::vector<std::string>> FractionalMultiples(const Json& schema, MultipleStep step,
                                                            JsonRules& rules) {
  const auto [low, high] = ReadRange(schema, step.scale, kExactInDouble);
  const bool repeats = step.scale % step.units == 0 && step.scale / step.units <= kMaxModulus;
  const bool are_few = (high - low) / std::min(step.units, step.scale) <= kMaxListedMultiples;
  if (!repeats && !are_few) return std::nullopt;
  std::vector<std::string> choices;
  AddFractionalMultiples("", step, {std::max<int64_t>(low, 0), high}, rules, choices);
  AddFractionalMultiples(R"("-" )", step, {std::max<int64_t>(-high, 1), -low}, rules, choices);
  return choices;
}

absl::StatusOr<std::string> BoundedNumber(const Json& schema, const std::string& path) {
  std::optional<double> low, high;
  if (schema.contains("minimum")) low = schema["minimum"].get<double>();
  if (schema.contains("maximum")) high = schema["maximum"].get<double>();
  const bool above =
      schema.contains("exclusiveMinimum") && (!low || schema["exclusiveMinimum"] >= *low);
  const bool below =
      schema.contains("exclusiveMaximum") && (!high || schema["exclusiveMaximum"] <= *high);
  if (above) low = schema["exclusiveMinimum"].get<double>();
  if (below) high = schema["exclusiveMaximum"].get<double>();
  if (low && high && (*low > *high || (*low == *high && (above || below)))) {
    return EmptyRange(path, "number");
  }
  // Bounds such as those of a double's range would take hundreds of digits to spell out.
  constexpr double kFarBound = 1e20;
  if (low < -kFarBound) low.reset();
  if (high > kFarBound) high.reset();
  if (!low && !high) return "number";
  const std::string regex = xgrammar::GenerateFloatRangeRegex(low, high, above, below);
  if (regex == "^()$") return EmptyRange(path, "number of 6 decimals");
  return RegexToEbnf(regex);
}

}  // namespace

absl::StatusOr<std::string> IntegerExpression(const Json& schema, const std::string& path,
                                              JsonRules& rules) {
  const WholeRange range = ReadRange(schema, /*scale=*/1, kIntegerLimit);
  if (range.low > range.high) return EmptyRange(path, "integer of up to 18 digits");
  const auto [units, scale] = ReadStep(schema).value_or(MultipleStep());
  const int64_t step = units / std::gcd(units, scale);  // The least multiple that is whole.
  if (step > 1 && (range.high - range.low) / step <= kMaxListedMultiples) {
    const std::vector<int64_t> multiples = ListMultiples(step, range);
    if (multiples.empty()) return EmptyRange(path, "multipleOf");
    return absl::StrCat("\"", absl::StrJoin(multiples, R"(" | ")"), "\"");
  }
  if (step > 1 && step <= kMaxModulus) return AnyMultiple(step, range, rules);
  if (range.low == -kIntegerLimit && range.high == kIntegerLimit) return "integer";
  return WholeRangeExpression(range);
}

absl::StatusOr<std::string> NumberExpression(const Json& schema, const std::string& path,
                                             JsonRules& rules) {
  const std::optional<MultipleStep> step = ReadStep(schema);
  if (!step) return BoundedNumber(schema, path);
  if (step->scale == 1) return IntegerExpression(schema, path, rules);
  const std::optional<std::vector<std::string>> choices = FractionalMultiples(schema, *step, rules);
  if (!choices) return BoundedNumber(schema, path);
  if (choices->empty()) return EmptyRange(path, "multipleOf");
  return absl::StrJoin(*choices, " | ");
}

}  // namespace tandem
