#include <algorithm>
#include <cmath>
#include <list>
#include <map>

#include "absl/numeric/int128.h"
#include "absl/strings/numbers.h"
#include "router/text/template/adapters.h"
#include "router/text/template/builtins.h"
#include "router/text/template/format.h"
#include "router/text/template/patterns.h"

namespace tandem::jinja {
namespace {

// Follows a path such as "function.name" or "0".
Value Lookup(Value item, const Value* path) {
  if (!IsGiven(path)) return item;
  if (!path->is(Type::kString)) return GetItem(item, *path);
  const Text dot(".");
  for (const Text& part : Split(path->text(), &dot, -1, Side::kLeft)) {
    uint32_t index = 0;
    const bool is_index = absl::SimpleAtoi(part.view(), &index);
    item = GetItem(item, is_index ? Value::Integer(index) : Value(part));
  }
  return item;
}

// What each of `items` is ordered by.
Values SortKeys(const Values& items, const Value* attribute, const Value* case_sensitive) {
  Values keys;
  for (const Value& item : items) {
    keys.push_back(Lookup(item, attribute));
    if (keys.back().is(Type::kString) && !IsTrue(case_sensitive)) {
      keys.back() = Value(ChangeCase(keys.back().text(), Case::kLower));
    }
  }
  return keys;
}

Value Sorted(const Values& items, const Value* attribute, const Value* case_sensitive,
             bool reverse) {
  const Values keys = SortKeys(items, attribute, case_sensitive);
  // A merge sort stays in bounds even when NaN makes the order inconsistent.
  std::list<size_t, BudgetAllocator<size_t>> order;
  for (size_t i = 0; i < items.size(); ++i) order.push_back(i);
  order.sort([&](size_t a, size_t b) {
    if (reverse) std::swap(a, b);
    return !Equal(keys[a], keys[b]) && Less(keys[a], keys[b]);
  });
  Values sorted;
  for (const size_t i : order) sorted.push_back(items[i]);
  return Value(std::move(sorted));
}

Value Sort(const Value& operand, const Arguments& arguments) {
  const auto [reverse, exact, attribute] =
      arguments.Bind({"reverse", "case_sensitive", "attribute"});
  if (IsGiven(attribute) && Find(Str(*attribute).view(), ",") != kNowhere) {
    Fail("sorting by several attributes is not supported");
  }
  return Sorted(operand.Iterate().items(), attribute, exact, IsTrue(reverse));
}

Value DictSort(const Value& operand, const Arguments& arguments) {
  const auto [exact, by, reverse] = arguments.Bind({"case_sensitive", "by", "reverse"});
  const std::string_view part = by != nullptr ? by->view() : "key";
  if (part != "key" && part != "value") Fail("dictsort sorts by 'key' or by 'value'");
  const Value position = Value::Integer(part == "key" ? 0 : 1);
  return Sorted(Pairs(operand.dict()), &position, exact, IsTrue(reverse));
}

Value Unique(const Value& operand, const Arguments& arguments) {
  const auto [exact, attribute] = arguments.Bind({"case_sensitive", "attribute"});
  const Value all = operand.Iterate();
  const Values keys = SortKeys(all.items(), attribute, exact);
  Dict seen;
  Values kept;
  for (size_t i = 0; i < keys.size(); ++i) {
    seen.Set(keys[i], Value());
    if (seen.entries().size() > kept.size()) kept.push_back(all.items()[i]);
  }
  return Value(std::move(kept), Type::kGenerator);
}

template <bool kLargest>
Value Extreme(const Value& operand, const Arguments& arguments) {
  const auto [exact, attribute] = arguments.Bind({"case_sensitive", "attribute"});
  const Value all = operand.Iterate();
  const Values keys = SortKeys(all.items(), attribute, exact);
  if (keys.empty()) return {};
  const auto best =
      kLargest ? std::ranges::max_element(keys, Less) : std::ranges::min_element(keys, Less);
  return all.items()[best - keys.begin()];
}

Value Sum(const Value& operand, const Arguments& arguments) {
  const auto [attribute, start] = arguments.Bind({"attribute", "start"});
  Value total = start != nullptr ? *start : Value::Integer(0);
  for (const Value all = operand.Iterate(); const Value& item : all.items()) {
    Spend(1);
    total = Arithmetic("+", std::move(total), Lookup(item, attribute));
  }
  return total;
}

Arguments WithoutFirst(const Arguments& arguments, size_t count) {
  Arguments rest = arguments;
  count = std::min(count, rest.positional.size());
  rest.positional.erase(rest.positional.begin(), rest.positional.begin() + count);
  return rest;
}

Value Map(const Value& operand, const Arguments& arguments) {
  const RecursionGuard guard;  // A template can ask this filter to apply itself.
  const Arguments rest = WithoutFirst(arguments, 1);
  Values results;
  for (const Value all = (operand.Truth() ? operand : Value()).Iterate();
       const Value& item : all.items()) {
    Spend(1);
    if (arguments.positional.empty()) {
      const auto [attribute, otherwise] = arguments.Bind({"attribute", "default"}, 1);
      results.push_back(Lookup(item, attribute));
      if (results.back().is(Type::kUndefined) && IsGiven(otherwise)) results.back() = *otherwise;
    } else {
      results.push_back(FindFilter(arguments.positional[0].view())(item, rest));
    }
  }
  return Value(std::move(results), Type::kGenerator);
}

template <bool kKeep, bool kByAttribute>
Value Select(const Value& operand, const Arguments& arguments) {
  const Values& given = arguments.positional;
  if (kByAttribute && given.empty()) Fail("missing argument 'attribute'");
  const size_t test_at = kByAttribute ? 1 : 0;
  const Arguments rest = WithoutFirst(arguments, test_at + 1);
  Values kept;
  for (const Value all = (operand.Truth() ? operand : Value()).Iterate();
       const Value& item : all.items()) {
    Spend(1);
    const Value tested = Lookup(item, kByAttribute ? given.data() : nullptr);
    const bool passes =
        test_at < given.size() ? FindTest(given[test_at].view())(tested, rest) : tested.Truth();
    if (passes == kKeep) kept.push_back(item);
  }
  return Value(std::move(kept), Type::kGenerator);
}

Value JoinFilter(const Value& operand, const Arguments& arguments) {
  const auto [separator, attribute] = arguments.Bind({"d", "attribute"});
  Values parts = operand.Iterate().items();
  for (Value& part : parts) part = Str(Lookup(part, attribute));
  return Value(Join(parts, separator != nullptr ? Str(*separator).text() : Text()));
}

Value Batch(const Value& operand, const Arguments& arguments) {
  const auto [count, fill] = arguments.Bind({"linecount", "fill_with"}, 1);
  if (count->index() < 1) Fail("batch needs a positive size");
  const size_t size = count->index();
  const Value all = operand.Iterate();
  Values batches;
  for (size_t at = 0; at < all.Length(); at += size) {
    Values batch(all.items().begin() + at, all.items().begin() + std::min(at + size, all.Length()));
    while (IsGiven(fill) && batch.size() < size) batch.push_back(*fill);
    batches.emplace_back(std::move(batch));
  }
  return Value(std::move(batches), Type::kGenerator);
}

Value Default(const Value& operand, const Arguments& arguments) {
  const auto [otherwise, if_false] = arguments.Bind({"default_value", "boolean"});
  if (IsTrue(if_false) ? operand.Truth() : !operand.is(Type::kUndefined)) return operand;
  return otherwise != nullptr ? *otherwise : Value(Text());
}

Value ToJsonFilter(const Value& operand, const Arguments& arguments) {
  const auto [ascii, indent, separators, sort] =
      arguments.Bind({"ensure_ascii", "indent", "separators", "sort_keys"});
  JsonStyle style{.ensure_ascii = IsTrue(ascii),
                  .sort_keys = IsTrue(sort),
                  .item_separator = Text(IsGiven(indent) ? "," : ", "),
                  .key_separator = Text(": ")};
  if (IsGiven(indent)) {
    style.indent =
        (indent->is(Type::kString) ? *indent : Arithmetic("*", Value::Plain(" "), *indent)).text();
  }
  if (IsGiven(separators)) {
    const Value pair = separators->Iterate();
    if (pair.Length() != 2) Fail("tojson needs two separators");
    style.item_separator = pair.items()[0].text();
    style.key_separator = pair.items()[1].text();
  }
  return Value(ToJson(operand, style));
}

Value Indent(const Value& operand, const Arguments& arguments) {
  const auto [width, first, blank] = arguments.Bind({"width", "first", "blank"});
  const Value margin = width == nullptr           ? Value::Plain("    ")
                       : width->is(Type::kString) ? *width
                                                  : Arithmetic("*", Value::Plain(" "), *width);
  Text text = operand.text();
  text.Append("\n");
  const Vector<Text> lines = SplitLines(text, /*keep_ends=*/false);
  Text out;
  for (const Text& line : lines) {
    const bool is_first = &line == lines.data();
    if (!is_first) out.Append("\n");
    if (is_first ? IsTrue(first) : line.size() > 0 || IsTrue(blank)) out.Append(margin.text());
    out.Append(line);
  }
  return Value(std::move(out), operand.is_markup());
}

Value ReplaceFilter(const Value& operand, const Arguments& arguments) {
  const auto [old_text, new_text, count] = arguments.Bind({"old", "new", "count"}, 2);
  return Value(Replace(Str(operand).text(), Str(*old_text).text(), Str(*new_text).text(),
                       IsGiven(count) ? count->index() : -1));
}

Value FormatFilter(const Value& operand, const Arguments& arguments) {
  const Value values = arguments.named.entries().empty() ? Value(arguments.positional, Type::kTuple)
                                                         : Value(arguments.named);
  return Value(FormatPercent(Str(operand).text(), values));
}

Value CenterFilter(const Value& operand, const Arguments& arguments) {
  const auto [width] = arguments.Bind({"width"});
  return Value(Center(Str(operand).text(), width != nullptr ? width->index() : 80, Text(" ")));
}

std::optional<double> AsFloat(const Value& operand) {
  if (operand.is_number() || operand.is(Type::kUndefined)) return operand.number();
  if (!operand.is(Type::kString)) return std::nullopt;
  SpendOnScan(operand.text().size());
  double number = 0;
  if (Find(operand.view(), "x") != kNowhere || !absl::SimpleAtod(operand.view(), &number)) {
    return std::nullopt;
  }
  return number;
}

Value Truncated(double number) {
  if (!(std::abs(number) < 0x1p126)) Fail(number, " does not fit in an integer");
  return Value::Integer(static_cast<Int>(number));
}

Value FloatFilter(const Value& operand, const Arguments& arguments) {
  const auto [otherwise] = arguments.Bind({"default"});
  const std::optional<double> number = AsFloat(operand);
  return !number && otherwise != nullptr ? *otherwise : Value::Float(number.value_or(0));
}

Value IntFilter(const Value& operand, const Arguments& arguments) {
  const auto [otherwise, base] = arguments.Bind({"default", "base"});
  if (operand.is_integral()) return Value::Integer(operand.integer());
  if (operand.is(Type::kString)) {
    SpendOnScan(operand.text().size());
    const int64_t radix = base != nullptr ? base->index() : 10;
    if (radix != 10 && radix != 16) Fail("int with base ", radix, " is not supported");
    absl::int128 integer = 0;
    if (radix == 10 ? absl::SimpleAtoi(operand.view(), &integer)
                    : absl::SimpleHexAtoi(operand.view(), &integer)) {
      // Multiplying fails if the result is out of range.
      return Arithmetic("*", Value::Integer(static_cast<Int>(integer)), Value::Integer(1));
    }
  }
  const std::optional<double> number = AsFloat(operand);
  if (number && std::isfinite(*number)) return Truncated(*number);
  return otherwise != nullptr ? *otherwise : Value::Integer(0);
}

Value Round(const Value& operand, const Arguments& arguments) {
  const auto [precision, method] = arguments.Bind({"precision", "method"});
  const int64_t digits = precision != nullptr ? precision->index() : 0;
  const std::string_view how = method != nullptr ? method->view() : "common";
  if (digits < 0 || digits > 22) Fail("rounding to ", digits, " digits is not supported");
  if (how == "ceil" || how == "floor") {
    const double scale = std::pow(10.0, digits);
    const double scaled = operand.number() * scale;
    return Value::Float((how == "ceil" ? std::ceil(scaled) : std::floor(scaled)) / scale + 0.0);
  }
  if (how != "common") Fail("round's method is 'common', 'ceil' or 'floor'");
  if (operand.is_integral()) return Value::Integer(operand.integer());
  // Through decimal, which rounds the exact binary value as Python does.
  return Value::Float(*AsFloat(
      Value(FormatPercent(Text(absl::StrCat("%.", digits, "f")), Value::Float(operand.number())))));
}

Value Abs(const Value& operand) {
  if (!operand.is_integral()) return Value::Float(std::abs(operand.number()));
  return Value::Integer(std::max(operand.integer(), -operand.integer()));
}

Value First(const Value& operand) {
  if (operand.is(Type::kGenerator)) return operand.Next().value_or(Value());
  const Value all = operand.is(Type::kString) ? operand : operand.Iterate();
  return all.has_items() && all.Truth() ? all.items().front() : GetItem(all, Value::Integer(0));
}

Value Last(const Value& operand) {
  if (operand.is(Type::kGenerator)) operand.FailAsNot("a list");
  const Value all = operand.is(Type::kString) ? operand : operand.Iterate();
  return all.has_items() && all.Truth() ? all.items().back() : GetItem(all, Value::Integer(-1));
}

Value Reverse(const Value& operand) {
  if (operand.is(Type::kString)) {
    return Slice(operand, Value::None(), Value::None(), Value::Integer(-1));
  }
  const Value all = operand.Iterate();
  return Value(Values(all.items().rbegin(), all.items().rend()),
               operand.is(Type::kGenerator) ? Type::kList : Type::kGenerator);
}

Value Items(const Value& operand) {
  return Value(operand.is(Type::kUndefined) ? Values() : Pairs(operand.dict()), Type::kGenerator);
}

Value Escape(const Value& operand) {
  return operand.is_markup() ? operand : Value(EscapeHtml(Str(operand).text()), /*markup=*/true);
}

Value Safe(const Value& operand) { return Value(Str(operand).text(), /*markup=*/true); }
Value Length(const Value& operand) { return Value::Integer(operand.Length()); }
Value List(const Value& operand) { return Value(operand.Iterate().items()); }
Value Title(const Value& operand) {
  return Value(ChangeCase(Str(operand).text(), Case::kTitleWords));
}

}  // namespace

Filter FindFilter(std::string_view name) {
  static const auto* const kFilters = new std::map<std::string_view, Filter>{
      {"abs", Unary<Abs>},
      {"batch", Batch},
      {"capitalize", ByMethod<"capitalize">},
      {"center", CenterFilter},
      {"count", Unary<Length>},
      {"d", Default},
      {"default", Default},
      {"dictsort", DictSort},
      {"e", Unary<Escape>},
      {"escape", Unary<Escape>},
      {"first", Unary<First>},
      {"float", FloatFilter},
      {"format", FormatFilter},
      {"indent", Indent},
      {"int", IntFilter},
      {"items", Unary<Items>},
      {"join", JoinFilter},
      {"last", Unary<Last>},
      {"length", Unary<Length>},
      {"list", Unary<List>},
      {"lower", ByMethod<"lower">},
      {"map", Map},
      {"max", Extreme<true>},
      {"min", Extreme<false>},
      {"reject", Select<false, false>},
      {"rejectattr", Select<false, true>},
      {"replace", ReplaceFilter},
      {"reverse", Unary<Reverse>},
      {"round", Round},
      {"safe", Unary<Safe>},
      {"select", Select<true, false>},
      {"selectattr", Select<true, true>},
      {"sort", Sort},
      {"string", Unary<Str>},
      {"sum", Sum},
      {"title", Unary<Title>},
      {"tojson", ToJsonFilter},
      {"trim", ByMethod<"strip">},
      {"unique", Unique},
      {"upper", ByMethod<"upper">},
  };
  const auto found = kFilters->find(name);
  if (found == kFilters->end()) Fail("the filter '", name, "' is not supported");
  return found->second;
}

}  // namespace tandem::jinja
