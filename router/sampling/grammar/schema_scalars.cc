#include "router/sampling/grammar/schema_scalars.h"

#include <json_schema_converter.h>  // XGrammar's, for its regular expressions of numeric ranges.

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <optional>

#include "absl/strings/str_cat.h"
#include "router/sampling/grammar/schema_keywords.h"

namespace tandem {
namespace {

constexpr int kBoundedDecimals = 6;

// Each pattern, taken whole, matches only valid values of its format, though not all of them.
std::optional<std::string> FormatPattern(const std::string& format, bool limited_length) {
  const std::string leap_year = R"([12]\d(0[48]|[2468][048]|[13579][26])|2000)";
  std::string date =
      R"(([12]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|()" +
      leap_year + ")-02-29)";
  std::string time =
      R"(([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,6})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d))";
  const std::string clock = R"(T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S))";
  const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  const std::string label = "[a-z0-9]+(-[a-z0-9]+)*";
  const std::string host = label + "(\\." + label + ")*";
  const std::string segment = R"(([\w.~!$&'()*+,;=:@/?-]|%[0-9A-F]{2})*)";
  const std::string uuid_tail = "[0-9a-f]{3}-[0-9a-f]{12}";
  if (format == "date") return date;
  if (format == "time") return time;
  if (format == "date-time") return date + "T" + time;
  if (format == "duration") {
    return R"(P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)()" + clock + ")?|" + clock + R"(|\d+W))";
  }
  if (format == "email") {  // Bounded, or a model that has not thought of the @ never stops.
    return R"([\w+-]{1,16}(\.[\w+-]{1,16})?@([a-z0-9]{1,16}[.-]){0,2}[a-z0-9]{1,16}\.[a-z]{2,8})";
  }
  if (format == "hostname") {  // DNS allows 63 characters in a label, and 253 in all.
    const std::string short_label = "[a-z0-9]{1,24}(-[a-z0-9]{1,11}){0,2}";
    return short_label + "(\\." + short_label + "){0,4}";
  }
  if (format == "ipv4") return "(" + octet + "\\.){3}" + octet;
  if (format == "ipv6") {
    return "(([0-9a-f]{1,4}:){7}[0-9a-f]{1,4}|(([0-9a-f]{1,4}:){1,4}|:)((:[0-9a-f]{1,4}){1,3}|:))";
  }
  if (format == "uuid") return "[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]" + uuid_tail;
  if (format == "uuid4") return "[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab]" + uuid_tail;
  if (format == "uri") {
    // A length can be fitted only to a pattern with one open-ended repeat, at its end.
    if (limited_length) return R"(https?://([a-z0-9-]{1,24}\.){1,3}[a-z]{2,8}/[\w.~+=&/?-]*)";
    return "[a-z][a-z0-9+.-]*://" + host + R"((:\d{1,5})?([/?])" + segment + ")?(#" + segment +
           ")?";
  }
  if (format == "password" || format == "binary" || format == "path") return "";
  return std::nullopt;
}

}  // namespace

absl::StatusOr<StringPattern> ReadPattern(const Json& schema, Count length,
                                          const std::string& path) {
  const std::string pattern = schema.value("pattern", "");
  if (!schema.contains("format")) return StringPattern{pattern, "pattern"};
  const std::string source = "format " + schema["format"].get<std::string>();
  const auto implied = FormatPattern(schema["format"], length.max < Count::kUnbounded);
  if (!implied) return SchemaError(path, source + " is not supported");
  if (!pattern.empty() && !implied->empty()) {
    return SchemaError(path, source + " cannot be combined with pattern");
  }
  if (implied->empty()) return StringPattern{pattern, source};
  return StringPattern{absl::StrCat("^", *implied, "$"), source};
}

absl::Status EmptyRange(const std::string& path, std::string_view what) {
  return SchemaError(path,
                     absl::StrCat("unsatisfiable: no ", what, " lies between minimum and maximum"));
}

int64_t IntegerBound(const Json& bound, int sign, bool exclusive) {
  const long double value = bound.is_number_float() || bound.is_number_unsigned()
                                ? bound.get<long double>()
                                : static_cast<long double>(bound.get<int64_t>());
  const long double least = exclusive ? std::floor(sign * value) + 1 : std::ceil(sign * value);
  return sign * std::clamp<long double>(least, -kIntegerLimit, kIntegerLimit + 1);
}

absl::StatusOr<std::string> NumberExpression(const Json& schema, const std::string& path) {
  std::optional<double> low, high;
  if (schema.contains("minimum")) low = schema["minimum"].get<double>();
  if (schema.contains("maximum")) high = schema["maximum"].get<double>();
  const bool above =
      schema.contains("exclusiveMinimum") && (!low || schema["exclusiveMinimum"] >= *low);
  const bool below =
      schema.contains("exclusiveMaximum") && (!high || schema["exclusiveMaximum"] <= *high);
  if (above) low = schema["exclusiveMinimum"].get<double>();
  if (below) high = schema["exclusiveMaximum"].get<double>();
  if (!low && !high) return "number";
  // Up to here a double tells apart all numbers of six decimals, so an exclusive bound holds.
  constexpr double kExactLimit = 1e9;
  if ((above && std::abs(*low) > kExactLimit) || (below && std::abs(*high) > kExactLimit)) {
    return SchemaError(path,
                       "exclusiveMinimum and exclusiveMaximum of a number must be within 1e9");
  }
  if (low && high && (*low > *high || (*low == *high && (above || below)))) {
    return EmptyRange(path, "number");
  }
  const std::string regex = xgrammar::GenerateFloatRangeRegex(low, high, above, below);
  if (regex == "^()$")
    return EmptyRange(path, absl::StrCat("number of ", kBoundedDecimals, " decimals"));
  return RegexToEbnf(regex);
}

}  // namespace tandem
