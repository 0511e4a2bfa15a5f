#include "router/sampling/grammar/schema_strings.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/substitute.h"
#include "router/sampling/grammar/pattern_to_ebnf.h"
#include "router/sampling/grammar/regex_to_ebnf.h"
#include "router/sampling/grammar/schema_keywords.h"
#include "router/sampling/grammar/string_lengths.h"

namespace tandem {
namespace {

// Like string_rest, but each escape is two bytes, which keeps a LengthCounter simple.
constexpr std::string_view kCountedRest =
    R"x( ("\"" | [^\u0000-\u001f"\\\ud800-\udfff] $0 | "\\" ["\\/bfnrt] $0) (=[ \n,:}\]]))x";

constexpr std::string_view kBase64 =
    "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}[AEIMQUYcgkosw048]=|[A-Za-z0-9+/][AQgw]==)?";

// Each pattern, taken whole, matches only valid values of its format, though not all of them.
// Empty for a format that is only checked when the output ends.
std::string FormatPattern(const std::string& format, bool limited_length) {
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
  if (format == "email" ||
      format == "idn-email") {  // Bounded, or a model that has not thought of the @ never stops.
    return R"([\w+-]{1,16}(\.[\w+-]{1,16})?@([a-z0-9]{1,16}[.-]){0,2}[a-z0-9]{1,16}\.[a-z]{2,8})";
  }
  if (format == "hostname" ||
      format == "idn-hostname") {  // DNS allows 63 characters in a label, and 253 in all.
    const std::string short_label = "[a-z0-9]{1,24}(-[a-z0-9]{1,11}){0,2}";
    return short_label + "(\\." + short_label + "){0,4}";
  }
  if (format == "ipv4") return "(" + octet + "\\.){3}" + octet;
  if (format == "ipv6") {
    return "(([0-9a-f]{1,4}:){7}[0-9a-f]{1,4}|(([0-9a-f]{1,4}:){1,4}|:)((:[0-9a-f]{1,4}){1,3}|:))";
  }
  if (format == "uuid") return "[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]" + uuid_tail;
  if (format == "uuid4") return "[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab]" + uuid_tail;
  if (format == "uri" || format == "iri") {
    // A length can be fitted only to a pattern with one open-ended repeat, at its end.
    if (limited_length) return R"(https?://([a-z0-9-]{1,24}\.){1,3}[a-z]{2,8}/[\w.~+=&/?-]*)";
    return "[a-z][a-z0-9+.-]*://" + host + R"((:\d{1,5})?([/?])" + segment + ")?(#" + segment +
           ")?";
  }
  if (format == "uri-reference" || format == "iri-reference") {
    const std::string relative =
        R"(/?([\w.~+-][\w.~+/-]*)?(\?)" + segment + ")?(#" + segment + ")?";
    return "(" + FormatPattern("uri", limited_length) + "|" + relative + ")";
  }
  std::string pointer = "(/([^~]|~[01])*)?";
  if (format == "json-pointer") return pointer;
  if (format == "relative-json-pointer") return R"((0|[1-9]\d{0,8})(#|)" + pointer + ")";
  return "";
}

struct StringRegex {
  std::string source;
  std::vector<RegexBranch> branches;  // None if the grammar is to follow no regular expression.
};

// A grammar follows one regular expression: the pattern or the format's, whichever says more.
absl::StatusOr<StringRegex> ChooseRegex(const Json& schema, Count length, const std::string& path) {
  const std::string pattern = schema.value("pattern", "");
  std::string format = FormatPattern(schema.value("format", ""), length.max < Count::kUnbounded);
  if (schema.contains("contentEncoding")) format = kBase64;
  if (!format.empty()) format = absl::StrCat("^", format, "$");
  std::vector<std::string> sources = {format, pattern};
  if (IsAnchored(pattern)) std::ranges::reverse(sources);
  for (std::string& source : sources) {
    if (source.empty()) continue;
    absl::StatusOr<std::vector<RegexBranch>> branches =
        ParseRegex(source, RegexReading::kApproximate);
    if (!branches.ok()) continue;
    const auto is_too_long = [&](const RegexBranch& branch) {
      return Length(branch.terms).min > length.max;
    };
    if (std::ranges::all_of(*branches, is_too_long)) {
      return Unsatisfiable(path, "maxLength leaves no room for the pattern or format");
    }
    return StringRegex{std::move(source), *std::move(branches)};
  }
  return StringRegex();
}

}  // namespace

absl::StatusOr<JsonRules::Rule> StringRule(const Json& schema, Count length,
                                           const std::string& path, JsonRules& rules) {
  ASSIGN_OR_RETURN(const StringRegex regex, ChooseRegex(schema, length, path));
  if (!regex.branches.empty()) {
    // Equal patterns get equal names, and so share their rules.
    const int id = rules.IdOf(absl::StrCat(length.min, " ", length.max, " ", regex.source));
    JsonStringRules string = JsonPatternToEbnf(regex.branches, length, id);
    rules.AddNamed(std::move(string.bodies));
    return JsonRules::Rule{.body = R"("\"" )" + string.start, .length = string.counted};
  }
  if (length == Count()) return JsonRules::Rule{"string"};
  const std::string name = LengthRuleName({.length = length});
  rules.AddNamed({{name, absl::Substitute(kCountedRest, name)}});
  return JsonRules::Rule{.body = R"("\"" )" + name, .length = length};
}

absl::StatusOr<std::optional<std::string>> BareStringToEbnf(const Json& schema, Count length,
                                                            const std::string& path) {
  ASSIGN_OR_RETURN(const StringRegex regex, ChooseRegex(schema, length, path));
  if (!regex.branches.empty()) return BarePatternToEbnf(regex.branches, length);
  if (length == Count()) return std::nullopt;
  return EbnfRepeat(R"([^<\ud800-\udfff])", length);
}

}  // namespace tandem
