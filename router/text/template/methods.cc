#include <algorithm>
#include <map>

#include "router/text/template/builtins.h"
#include "router/text/template/patterns.h"

namespace tandem::jinja {
namespace {

using Method = Value (*)(const Value& self, const Arguments& arguments);
using Methods = std::map<std::string_view, Method>;

Value ListOf(Vector<Text> texts, Type type = Type::kList) {
  Values items;
  items.reserve(texts.size());
  for (Text& text : texts) items.emplace_back(std::move(text));
  return Value(std::move(items), type);
}

template <Side kSide>
Value StripMethod(const Value& self, const Arguments& arguments) {
  const auto [chars] = arguments.Bind({"chars"});
  return Value(Strip(self.text(), kSide, IsGiven(chars) ? &chars->text() : nullptr),
               self.is_markup());
}

template <Side kFrom>
Value SplitMethod(const Value& self, const Arguments& arguments) {
  const auto [separator, limit] = arguments.Bind({"sep", "maxsplit"});
  return ListOf(Split(self.text(), IsGiven(separator) ? &separator->text() : nullptr,
                      limit != nullptr ? limit->index() : -1, kFrom));
}

template <Side kFrom>
Value Partition(const Value& self, const Arguments& arguments) {
  const Text& separator = arguments.Only("sep").text();
  Vector<Text> parts = Split(self.text(), &separator, 1, kFrom);
  if (parts.size() == 1) {
    parts.insert(kFrom == Side::kLeft ? parts.end() : parts.begin(), 2, Text());
  } else {
    const size_t at = parts[0].size();
    parts.insert(parts.begin() + 1, self.text().Sub(at, at + separator.size()));
  }
  return ListOf(std::move(parts), Type::kTuple);
}

template <Case kTo>
Value CaseMethod(const Value& self, const Arguments& arguments) {
  arguments.ExpectNone();
  return Value(ChangeCase(self.text(), kTo), self.is_markup());
}

// The arguments of a search: what to look for, and the part of the string to look in.
struct Search {
  Search(const Value& self, const Arguments& arguments) : bytes(self.view()) {
    const auto [sub, start, end] = arguments.Bind({"sub", "start", "end"}, 1);
    needle = sub;
    if (!IsGiven(start) && !IsGiven(end)) return;
    const auto length = static_cast<int64_t>(self.Length());
    const auto place = [length](const Value& bound) {
      return std::max<int64_t>(bound.index() + (bound.index() < 0 ? length : 0), 0);
    };
    first = IsGiven(start) ? place(*start) : 0;
    const int64_t last = IsGiven(end) ? std::min(place(*end), length) : length;
    possible = first <= last;
    if (!possible) return;
    bytes = bytes.substr(0, self.string().Offset(last)).substr(self.string().Offset(first));
  }

  const Value* needle = nullptr;
  std::string_view bytes;
  int64_t first = 0;  // In characters.
  bool possible = true;
};

template <Side kSide>
Value HasAffix(const Value& self, const Arguments& arguments) {
  const Search search(self, arguments);
  const auto matches = [&search](const Value& affix) {
    Spend(1 + affix.text().size() / 128);
    return search.possible && (kSide == Side::kLeft ? search.bytes.starts_with(affix.view())
                                                    : search.bytes.ends_with(affix.view()));
  };
  const Value& affixes = *search.needle;
  return Value::Bool(affixes.is(Type::kTuple) ? std::ranges::any_of(affixes.items(), matches)
                                              : matches(affixes));
}

template <Side kSide>
Value RemoveAffix(const Value& self, const Arguments& arguments) {
  const size_t size = arguments.Only("affix").text().size();
  if (!HasAffix<kSide>(self, arguments).Truth()) return self;
  const size_t begin = kSide == Side::kLeft ? size : 0;
  return Value(self.text().Sub(begin, begin + self.text().size() - size));
}

template <Side kFrom, bool kMustExist>
Value Locate(const Value& self, const Arguments& arguments) {
  const Search search(self, arguments);
  const std::string_view needle = search.needle->view();
  const size_t at =
      kFrom == Side::kLeft ? Find(search.bytes, needle) : FindLast(search.bytes, needle);
  if (search.possible && at != kNowhere) {
    return Value::Integer(search.first + CountChars(search.bytes.substr(0, at)));
  }
  if (kMustExist) Fail("index did not find the substring");
  return Value::Integer(-1);
}

Value CountInString(const Value& self, const Arguments& arguments) {
  const Search search(self, arguments);
  const std::string_view needle = search.needle->view();
  if (!search.possible) return Value::Integer(0);
  if (needle.empty()) return Value::Integer(CountChars(search.bytes) + 1);
  size_t count = 0;
  for (size_t at = 0; (at = Find(search.bytes, needle, at)) != kNowhere; at += needle.size()) {
    ++count;
  }
  return Value::Integer(count);
}

bool AnyChar(const Value& self, bool (*matches)(char32_t)) {
  for (size_t at = 0; at < self.text().size();) {
    Spend(1);
    if (matches(NextChar(self.view(), at))) return true;
  }
  return false;
}

template <bool (*... kClasses)(char32_t)>
Value ConsistsOf(const Value& self, const Arguments& arguments) {
  arguments.ExpectNone();
  return Value::Bool(self.Truth() &&
                     !AnyChar(self, [](char32_t c) { return !(kClasses(c) || ...); }));
}

template <bool (*kWanted)(char32_t), bool (*kOther)(char32_t)>
Value IsInCase(const Value& self, const Arguments& arguments) {
  arguments.ExpectNone();
  return Value::Bool(AnyChar(self, kWanted) && !AnyChar(self, kOther));
}

size_t Margin(const Value& self, const Value& width) {
  return std::max<int64_t>(width.index() - static_cast<int64_t>(self.Length()), 0);
}

template <Side kPadded>
Value Justify(const Value& self, const Arguments& arguments) {
  const auto [width, fill] = arguments.Bind({"width", "fillchar"}, 1);
  if (fill != nullptr && fill->Length() != 1) Fail("the fill must be one character");
  const Text padding = fill != nullptr ? fill->text() : Text(" ");
  if (kPadded == Side::kBoth) return Value(Center(self.text(), width->index(), padding));
  const size_t margin = Margin(self, *width);
  const size_t left = kPadded == Side::kLeft ? margin : 0;
  return Value(Pad(self.text(), left, margin - left, padding));
}

Value ZeroFill(const Value& self, const Arguments& arguments) {
  const size_t sign = self.view().starts_with('-') || self.view().starts_with('+') ? 1 : 0;
  Text text = self.text().Sub(0, sign);
  text.AppendRepeated(Text("0"), Margin(self, arguments.Only("width")));
  text.Append(self.text(), sign, self.text().size());
  return Value(std::move(text));
}

Value ReplaceMethod(const Value& self, const Arguments& arguments) {
  const auto [old_text, new_text, count] = arguments.Bind({"old", "new", "count"}, 2);
  return Value(Replace(self.text(), old_text->text(), new_text->text(),
                       count != nullptr ? count->index() : -1));
}

Value JoinMethod(const Value& self, const Arguments& arguments) {
  return Value(Join(arguments.Only("iterable").Iterate().items(), self.text()));
}

Value FormatMethod(const Value& self, const Arguments& arguments) {
  return Value(FormatBraces(self.text(), arguments));
}

Value SplitLinesMethod(const Value& self, const Arguments& arguments) {
  return ListOf(SplitLines(self.text(), IsTrue(arguments.Bind({"keepends"})[0])));
}

Value Copy(const Value& self, const Arguments& arguments) {
  arguments.ExpectNone();
  return self;
}

Value CountInList(const Value& self, const Arguments& arguments) {
  const Value& wanted = arguments.Only("value");
  return Value::Integer(
      std::ranges::count_if(self.items(), [&](const Value& item) { return Equal(item, wanted); }));
}

Value IndexInList(const Value& self, const Arguments& arguments) {
  const Value& wanted = arguments.Only("value");
  for (size_t i = 0; i < self.Length(); ++i) {
    if (Equal(self.items()[i], wanted)) return Value::Integer(i);
  }
  Fail("index did not find the value in the list");
}

Value Get(const Value& self, const Arguments& arguments) {
  const auto [key, otherwise] = arguments.Bind({"key", "default"}, 1);
  if (const Value* found = self.dict().Find(*key)) return *found;
  return otherwise != nullptr ? *otherwise : Value::None();
}

template <Value Dict::Entry::* kPart>
Value KeysOrValues(const Value& self, const Arguments& arguments) {
  arguments.ExpectNone();
  Values parts;
  for (const Dict::Entry& entry : self.dict().entries()) parts.push_back(entry.*kPart);
  return Value(std::move(parts), Type::kView);
}

Value Items(const Value& self, const Arguments& arguments) {
  arguments.ExpectNone();
  return Value(Pairs(self.dict()), Type::kView);
}

Value Cycle(const Value& self, const Arguments& arguments) {
  if (arguments.positional.empty()) Fail("loop.cycle needs an argument");
  return arguments.positional[self.loop().index % arguments.positional.size()];
}

Value Changed(const Value& self, const Arguments& arguments) {
  Loop& loop = self.loop();
  if (!loop.next) Fail("loop.changed is called after its loop has ended");
  Value now(arguments.positional);
  if (loop.last_changed && Equal(*loop.last_changed, now)) return Value::Bool(false);
  loop.last_changed = std::move(now);
  return Value::Bool(true);
}

// A null method exists in Python but is not supported.
const Methods* MethodsOf(Type type) {
  static const auto* const kString = new Methods{
      {"capitalize", CaseMethod<Case::kCapitalize>},
      {"casefold", nullptr},
      {"center", Justify<Side::kBoth>},
      {"count", CountInString},
      {"encode", nullptr},
      {"endswith", HasAffix<Side::kRight>},
      {"expandtabs", nullptr},
      {"find", Locate<Side::kLeft, false>},
      {"format", FormatMethod},
      {"format_map", nullptr},
      {"index", Locate<Side::kLeft, true>},
      {"isalnum", ConsistsOf<IsAlpha, IsDigit>},
      {"isalpha", ConsistsOf<IsAlpha>},
      {"isascii", nullptr},
      {"isdecimal", ConsistsOf<IsDigit>},
      {"isdigit", ConsistsOf<IsDigit>},
      {"isidentifier", nullptr},
      {"islower", IsInCase<IsLower, IsUpper>},
      {"isnumeric", nullptr},
      {"isprintable", nullptr},
      {"isspace", ConsistsOf<IsSpace>},
      {"istitle", nullptr},
      {"isupper", IsInCase<IsUpper, IsLower>},
      {"join", JoinMethod},
      {"ljust", Justify<Side::kRight>},
      {"lower", CaseMethod<Case::kLower>},
      {"lstrip", StripMethod<Side::kLeft>},
      {"maketrans", nullptr},
      {"partition", Partition<Side::kLeft>},
      {"removeprefix", RemoveAffix<Side::kLeft>},
      {"removesuffix", RemoveAffix<Side::kRight>},
      {"replace", ReplaceMethod},
      {"rfind", Locate<Side::kRight, false>},
      {"rindex", Locate<Side::kRight, true>},
      {"rjust", Justify<Side::kLeft>},
      {"rpartition", Partition<Side::kRight>},
      {"rsplit", SplitMethod<Side::kRight>},
      {"rstrip", StripMethod<Side::kRight>},
      {"split", SplitMethod<Side::kLeft>},
      {"splitlines", SplitLinesMethod},
      {"startswith", HasAffix<Side::kLeft>},
      {"strip", StripMethod<Side::kBoth>},
      {"swapcase", nullptr},
      {"title", CaseMethod<Case::kTitle>},
      {"translate", nullptr},
      {"upper", CaseMethod<Case::kUpper>},
      {"zfill", ZeroFill},
  };
  static const auto* const kList =
      new Methods{{"copy", Copy}, {"count", CountInList}, {"index", IndexInList}};
  static const auto* const kDict = new Methods{
      {"copy", Copy},
      {"fromkeys", nullptr},
      {"get", Get},
      {"items", Items},
      {"keys", KeysOrValues<&Dict::Entry::first>},
      {"values", KeysOrValues<&Dict::Entry::second>},
  };
  static const auto* const kLoop = new Methods{{"changed", Changed}, {"cycle", Cycle}};
  if (type == Type::kString) return kString;
  if (type == Type::kDict) return kDict;
  if (type == Type::kLoop) return kLoop;
  return type == Type::kList || type == Type::kTuple ? kList : nullptr;
}

}  // namespace

Text Join(const Values& parts, const Text& separator) {
  Spend(parts.size());
  Text out;
  for (const Value& part : parts) {
    if (&part != parts.data()) out.Append(separator);
    out.Append(part.text());
  }
  return out;
}

std::optional<Value> FindMethod(const Value& self, const Value& name) {
  const Methods* methods = MethodsOf(self.type());
  if (methods == nullptr) return std::nullopt;
  const auto found = methods->find(name.view());
  if (found == methods->end()) {
    static constexpr std::string_view kChangesDict[] = {"clear", "pop", "popitem", "setdefault",
                                                        "update"};
    if (!self.is(Type::kDict) || std::ranges::count(kChangesDict, name.view()) == 0) {
      return std::nullopt;
    }
    return Value::Undefined(name);
  }
  return Value::Callable(
      [self, found](const Arguments& arguments) {
        if (found->second == nullptr) Fail("the method '", found->first, "' is not supported");
        return found->second(self, arguments);
      },
      self);
}

}  // namespace tandem::jinja
