#include "router/text/template/patterns.h"

#include <algorithm>
#include <charconv>
#include <clocale>
#include <cmath>
#include <ctime>

#include "absl/strings/ascii.h"
#include "router/text/template/format.h"
#include "router/text/template/number_text.h"

namespace tandem::jinja {
namespace {

// How one field of a pattern is laid out.
struct Field {
  Text fill{" "};
  char align = 0;  // One of <>^=, or 0 for the value's own.
  char sign = 0;   // '+' or ' ' to show before a number that is not negative.
  bool grouped = false;
  int64_t width = 0;
  int64_t precision = -1;
  char type = 0;
};

// Consumes and returns the first byte of `rest` if it is one of `choices`; else returns 0.
char Take(std::string_view& rest, std::string_view choices) {
  if (rest.empty() || choices.find(rest[0]) == kNowhere) return 0;
  const char taken = rest[0];
  rest.remove_prefix(1);
  return taken;
}

int64_t TakeNumber(std::string_view& rest) {
  int64_t number = 0;
  while (const char digit = Take(rest, "0123456789")) {
    number = std::min<int64_t>(number * 10 + (digit - '0'), kMaxTextBytes + 1);
  }
  return number;
}

std::string FormatNumber(const Value& value, const Field& field) {
  const char type = absl::ascii_tolower(field.type);
  std::string digits;
  if (type == 'd' || type == 'x' || type == 'o' || type == 'b') {
    if (field.precision >= 0) Fail("a precision for an integer is not supported");
    digits = Digits(value.integer(), type == 'd' ? 10 : type == 'x' ? 16 : type == 'o' ? 8 : 2);
  } else if (type == 0) {
    if (field.precision >= 0) Fail("a precision without f, e or g is not supported");
    digits = value.is_integral() ? Digits(value.integer()) : FloatRepr(value.number());
  } else {
    if (field.precision > kMaxPrecision) Fail("a format's precision is over ", kMaxPrecision);
    const auto form = type == 'e'   ? std::chars_format::scientific
                      : type == 'g' ? std::chars_format::general
                                    : std::chars_format::fixed;
    digits = FloatChars(value.number() * (type == '%' ? 100 : 1), form,
                        field.precision < 0 ? 6 : static_cast<int>(field.precision));
    if (type == '%') digits += '%';
  }
  if (type != field.type) absl::AsciiStrToUpper(&digits);
  const size_t first = digits[0] == '-' ? 1 : 0;
  if (field.grouped) {
    size_t end = std::min(digits.find_first_not_of("0123456789", first), digits.size());
    for (; end > first + 3; end -= 3) digits.insert(end - 3, ",");
  }
  if (first == 0 && field.sign != 0) digits.insert(0, 1, field.sign);
  return digits;
}

void AppendField(const Value& value, const Field& field, Text& out) {
  const bool is_text = field.type == 's' || (field.type == 0 && !value.is_number());
  Text text = is_text ? value.text() : Text(FormatNumber(value, field));
  if (is_text && field.precision >= 0 && field.precision < value.Length()) {
    text = text.Sub(0, value.string().Offset(field.precision));
  }
  const size_t margin = std::max<int64_t>(0, field.width - CountChars(text.view()));
  const char align = field.align != 0 ? field.align : is_text ? '<' : '>';
  if (align == '=' && !is_text && !absl::ascii_isalnum(text.view()[0])) {
    out.Append(text, 0, 1);
    text = text.Sub(1, text.size());
  }
  const size_t left = align == '<' ? 0 : align == '^' ? margin / 2 : margin;
  out.Append(Pad(text, left, margin - left, field.fill));
}

// Parses what follows the colon in a field of str.format.
Field ParseBraceField(const Text& specification, bool for_number) {
  std::string_view rest = specification.view();
  Field field;
  size_t fill_size = 0;
  if (!rest.empty()) NextChar(rest, fill_size);
  if (fill_size < rest.size() && std::string_view("<>^=").find(rest[fill_size]) != kNowhere) {
    field.fill = specification.Sub(0, fill_size);
    rest.remove_prefix(fill_size);
  }
  const bool has_fill = rest.size() < specification.size();
  field.align = Take(rest, "<>^=");
  field.sign = Take(rest, "+ ");
  if (Take(rest, "0") != 0) {
    if (!has_fill) field.fill = Text("0");
    if (field.align == 0 && for_number) field.align = '=';
  }
  field.width = TakeNumber(rest);
  field.grouped = Take(rest, ",") != 0;
  if (Take(rest, ".") != 0) field.precision = TakeNumber(rest);
  field.type = Take(rest, "sdxXobfFeEgG%");
  if (!rest.empty()) Fail("the format '", specification.view(), "' is not supported");
  return field;
}

void AppendBraceField(const Text& inside, const Arguments& arguments, size_t& next, Text& out) {
  const std::string_view name = inside.view().substr(0, inside.view().find_first_of("!:"));
  if (name.find_first_of(".[") != kNowhere || inside.view().find('{') != kNowhere) {
    Fail("the format field '", inside.view(), "' is not supported");
  }
  std::string_view rest = name;
  const size_t position = name.empty() ? next++ : TakeNumber(rest);
  const Value* argument = !rest.empty() ? arguments.named.Find(Value::Plain(name))
                          : position < arguments.positional.size() ? &arguments.positional[position]
                                                                   : nullptr;
  if (argument == nullptr) Fail("format has no argument for the field '{", inside.view(), "}'");
  Value value = *argument;
  rest = inside.view().substr(name.size());
  if (Take(rest, "!") != 0) {
    const char conversion = Take(rest, "rs");
    if (conversion == 0) Fail("the format field '", inside.view(), "' is not supported");
    value = conversion == 'r' ? Repr(value) : Str(value);
  }
  Take(rest, ":");
  if (rest.empty()) return AppendStr(value, out);
  const Text specification = inside.Sub(inside.size() - rest.size(), inside.size());
  AppendField(value, ParseBraceField(specification, value.is_number()), out);
}

// Parses what follows the % and any key in a field of the % operator.
Field ParsePercentField(std::string_view& rest) {
  Field field;
  field.align = '>';
  bool zeros = false;
  while (const char flag = Take(rest, "-+ 0")) {
    if (flag == '-') field.align = '<';
    if (flag == '0') zeros = true;
    if (flag == '+' || (flag == ' ' && field.sign == 0)) field.sign = flag;
  }
  field.width = TakeNumber(rest);
  if (Take(rest, ".") != 0) field.precision = TakeNumber(rest);
  field.type = Take(rest, "srdixXofFeEgG");
  if (field.type == 0) Fail("a % format has a conversion that is not supported");
  if (field.type == 'i') field.type = 'd';
  if (zeros && field.align == '>' && field.type != 's' && field.type != 'r') {
    field.fill = Text("0");
    field.align = '=';
  }
  return field;
}

}  // namespace

Text FormatPercent(const Text& pattern, const Value& values) {
  SpendOnScan(pattern.size());
  const Values positional = values.is(Type::kTuple) ? values.items() : Values{values};
  size_t used = 0;
  Text out;
  for (std::string_view rest = pattern.view(); !rest.empty();) {
    const size_t at = pattern.size() - rest.size();
    const size_t plain = std::min(rest.find('%'), rest.size());
    rest.remove_prefix(plain);
    const bool percent = Take(rest, "%") != 0;
    const bool doubled = Take(rest, "%") != 0;
    out.Append(pattern, at, at + plain + (doubled ? 1 : 0));
    if (!percent || doubled) continue;
    const Value* value = nullptr;
    if (const size_t close = rest.starts_with('(') ? rest.find(')') : kNowhere; close != kNowhere) {
      value = values.dict().Find(Value::Plain(rest.substr(1, close - 1)));
      rest.remove_prefix(close + 1);
    } else if (used < positional.size()) {
      value = &positional[used++];
    }
    if (value == nullptr) Fail("a % format has a field with no value");
    Field field = ParsePercentField(rest);
    Value shown = *value;
    if (field.type == 's' || field.type == 'r') {
      shown = std::exchange(field.type, 's') == 's' ? Str(shown) : Repr(shown);
    } else if (field.type == 'd' && shown.is(Type::kFloat)) {
      shown = Value::Float(std::trunc(shown.number()) + 0.0);  // The sum turns -0 into 0.
      field.type = 'f';
      field.precision = 0;
    }
    AppendField(shown, field, out);
  }
  if (used < positional.size() && !values.is(Type::kDict) && !values.is(Type::kList)) {
    Fail("a % format has more values than fields");
  }
  return out;
}

Text FormatBraces(const Text& pattern, const Arguments& arguments) {
  SpendOnScan(pattern.size());
  const std::string_view bytes = pattern.view();
  size_t next_argument = 0;
  Text out;
  for (size_t at = 0; at < bytes.size();) {
    const size_t brace = std::min(bytes.find_first_of("{}", at), bytes.size());
    const bool doubled = brace + 1 < bytes.size() && bytes[brace + 1] == bytes[brace];
    out.Append(pattern, at, brace + (doubled ? 1 : 0));
    at = brace + 2;
    if (brace == bytes.size() || doubled) continue;
    const size_t close = bytes.find('}', brace);
    if (close == brace || close == kNowhere) Fail("a format string has an unmatched brace");
    AppendBraceField(pattern.Sub(brace + 1, close), arguments, next_argument, out);
    at = close + 1;
  }
  return out;
}

Text FormatTime(const Text& pattern, int64_t unix_time) {
  static const locale_t kCLocale = newlocale(LC_ALL_MASK, "C", nullptr);
  const time_t time = unix_time;
  tm parts{};
  if (gmtime_r(&time, &parts) == nullptr) Fail("the time ", unix_time, " is out of range");
  SpendOnScan(pattern.size());
  Text out;
  for (size_t at = 0; at < pattern.size();) {
    const size_t percent = std::min(pattern.view().find('%', at), pattern.size());
    out.Append(pattern, at, percent);
    if (percent == pattern.size()) break;
    std::string_view rest = pattern.view().substr(percent + 1);
    Take(rest, "-_0^");
    const char letter = Take(rest, "aAbBcCdDeFfgGhHIjklmMnpPrRStTuUVwWxXyYzZ%");
    if (letter == 0) Fail("the time format '", pattern.view(), "' is not supported");
    at = pattern.size() - rest.size();
    const Text directive = pattern.Sub(percent, at);
    std::array<char, 64> buffer{};
    // Python's time has no zone, so it leaves %z and %Z empty.
    if (letter != 'f' && letter != 'z' && letter != 'Z') {
      strftime_l(buffer.data(), buffer.size(), std::string(directive.view()).c_str(), &parts,
                 kCLocale);
    }
    out.Append(letter == 'f' ? "000000" : buffer.data(), directive.has_marks());
  }
  return out;
}

}  // namespace tandem::jinja
