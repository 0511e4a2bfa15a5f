#include "router/sampling/schema/schema_formats.h"

#include <algorithm>
#include <boost/url/ipv4_address.hpp>
#include <boost/url/ipv6_address.hpp>
#include <boost/url/parse.hpp>
#include <chrono>
#include <functional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "router/sampling/schema/schema_pattern.h"

namespace tandem {
namespace {

using FormatTest = std::function<bool(std::string_view, StepBudget&)>;

FormatTest MatchesWhole(std::string_view regex) {
  return [pattern = SchemaPattern::Compile(absl::StrCat("^(?:", regex, ")$")).value()](
             std::string_view text, StepBudget& budget) { return pattern.IsFoundIn(text, budget); };
}

// An international form is checked as its ASCII twin is, with a letter for each other character.
FormatTest International(const FormatTest& test) {
  return [test](std::string_view text, StepBudget& budget) {
    std::string ascii;
    for (const char c : text) {
      if ((c & 0xC0) != 0x80) ascii += absl::ascii_isascii(c) ? c : 'x';
    }
    return test(ascii, budget);
  };
}

int TwoDigits(std::string_view text, size_t at) {
  return (text[at] - '0') * 10 + (text[at + 1] - '0');
}

bool IsDate(std::string_view text, StepBudget& budget) {
  static const FormatTest has_shape = MatchesWhole(R"(\d{4}-\d\d-\d\d)");
  if (!has_shape(text, budget)) return false;
  const std::chrono::year year(TwoDigits(text, 0) * 100 + TwoDigits(text, 2));
  return (year / TwoDigits(text, 5) / TwoDigits(text, 8)).ok();
}

bool IsTime(std::string_view text, StepBudget& budget) {
  static const FormatTest has_shape = MatchesWhole(
      R"(([01]\d|2[0-3]):[0-5]\d:([0-5]\d|60)(\.\d+)?([Zz]|[+-]([01]\d|2[0-3]):[0-5]\d))");
  if (!has_shape(text, budget)) return false;
  if (TwoDigits(text, 6) < 60) return true;
  // A leap second ends a day of UTC.
  constexpr int kMinutesInDay = 24 * 60;
  int minute = TwoDigits(text, 0) * 60 + TwoDigits(text, 3);
  if (absl::ascii_isdigit(text.back())) {
    const std::string_view zone = text.substr(text.size() - 6);
    const int offset = TwoDigits(zone, 1) * 60 + TwoDigits(zone, 4);
    minute += zone[0] == '+' ? -offset : offset;
  }
  return (minute + 1) % kMinutesInDay == 0;
}

bool IsDateTime(std::string_view text, StepBudget& budget) {
  constexpr size_t kDateSize = 10;
  return text.size() > kDateSize && absl::ascii_toupper(text[kDateSize]) == 'T' &&
         IsDate(text.substr(0, kDateSize), budget) && IsTime(text.substr(kDateSize + 1), budget);
}

bool IsIpv4(std::string_view text, StepBudget& /*budget*/) {
  return boost::urls::parse_ipv4_address(text).has_value();
}

bool IsIpv6(std::string_view text, StepBudget& /*budget*/) {
  return boost::urls::parse_ipv6_address(text).has_value();
}

bool IsUri(std::string_view text, StepBudget& /*budget*/) {
  return boost::urls::parse_uri(text).has_value();
}

bool IsUriReference(std::string_view text, StepBudget& /*budget*/) {
  return boost::urls::parse_uri_reference(text).has_value();
}

bool IsHostname(std::string_view text, StepBudget& budget) {
  constexpr size_t kLongestName = 253;
  static const FormatTest has_shape = [] {
    const std::string label = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?";
    return MatchesWhole(label + "(\\." + label + ")*");
  }();
  return text.size() <= kLongestName && has_shape(text, budget);
}

bool IsEmail(std::string_view text, StepBudget& budget) {
  static const FormatTest is_local_part = [] {
    const std::string atom = R"([\w!#$%&'*+/=?^`{|}~-]+)";
    return MatchesWhole(atom + "(\\." + atom + R"()*|"([ !#-\[\]-~]|\\[ -~])*")");
  }();
  const size_t at = text.rfind('@');
  if (at == text.npos || !is_local_part(text.substr(0, at), budget)) return false;
  const std::string_view domain = text.substr(at + 1);
  if (!domain.starts_with('[') || !domain.ends_with(']')) return IsHostname(domain, budget);
  const std::string_view address = domain.substr(1, domain.size() - 2);
  constexpr std::string_view kTag = "IPv6:";
  return address.starts_with(kTag) ? IsIpv6(address.substr(kTag.size()), budget)
                                   : IsIpv4(address, budget);
}

bool IsRegex(std::string_view text, StepBudget& budget) {
  constexpr int64_t kStepsForEachByte = 64;  // Counted groups are compiled as copies.
  // PCRE2 has more escapes and kinds of group than ECMAScript.
  static const FormatTest has_only_ecmascript = MatchesWhole(
      R"((?:\\[^A-Za-z]|\\[bBcdDfknpPrsStuvwWx]|\[(?:\\[^]|[^\]\\])*\]|\((?!\?[^:=!<])|[^\\(\[])*+)");
  return budget.Spend(kStepsForEachByte * text.size()) && has_only_ecmascript(text, budget) &&
         SchemaPattern::Compile(text).ok();
}

FormatTest DurationTest() {
  const std::string time = R"(T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S))";
  const std::string date = R"((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D))";
  return MatchesWhole(absl::StrCat("P(", date, "(", time, ")?|", time, R"(|\d+W))"));
}

FormatTest UriTemplateTest() {
  const std::string encoded = "%[0-9A-Fa-f]{2}";
  const std::string name = "(\\w|" + encoded + ")(\\.?(\\w|" + encoded + "))*";
  const std::string variable = name + R"((:[1-9]\d{0,3}|\*)?)";
  return MatchesWhole(absl::StrCat(R"(([^\u0000- "%<>\\^`{|}\u007f]|)", encoded,
                                   R"(|\{[+#./;?&=,!@|]?)", variable, "(,", variable, ")*\\})*"));
}

const absl::flat_hash_map<std::string, FormatTest>& FormatTests() {
  static const auto* const tests = [] {
    const std::string pointer = "(/([^~/]|~[01])*+)*+";
    const auto uuid = [](std::string_view version, std::string_view variant) {
      return MatchesWhole(absl::StrCat("(?i)[0-9a-f]{8}-[0-9a-f]{4}-", version, "[0-9a-f]{3}-",
                                       variant, "[0-9a-f]{3}-[0-9a-f]{12}"));
    };
    return new absl::flat_hash_map<std::string, FormatTest>{
        {"date", IsDate},
        {"date-time", IsDateTime},
        {"duration", DurationTest()},
        {"email", IsEmail},
        {"hostname", IsHostname},
        {"idn-email", International(IsEmail)},
        {"idn-hostname", International(IsHostname)},
        {"ipv4", IsIpv4},
        {"ipv6", IsIpv6},
        {"iri", International(IsUri)},
        {"iri-reference", International(IsUriReference)},
        {"json-pointer", MatchesWhole(pointer)},
        {"regex", IsRegex},
        {"relative-json-pointer", MatchesWhole(R"((0|[1-9]\d*)(#|)" + pointer + ")")},
        {"time", IsTime},
        {"uri", IsUri},
        {"uri-reference", IsUriReference},
        {"uri-template", UriTemplateTest()},
        {"uuid", uuid("[0-9a-f]", "[0-9a-f]")},
        {"uuid4", uuid("4", "[89ab]")}};
  }();
  return *tests;
}

}  // namespace

bool IsKnownFormat(std::string_view format) { return FormatTests().contains(format); }

bool HasFormat(std::string_view text, std::string_view format, StepBudget& budget) {
  return budget.SpendOnBytes(text.size()) && FormatTests().at(format)(text, budget);
}

}  // namespace tandem
