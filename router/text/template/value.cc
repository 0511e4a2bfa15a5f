#include "router/text/template/value.h"

#include <algorithm>

namespace tandem::jinja {
namespace {

struct Sequence {
  Values items;
  size_t taken = 0;  // How many items have been read, if this is a generator.
};

bool SameBytes(std::string_view a, std::string_view b) {
  if (a.size() != b.size()) return false;
  Spend(a.size() / 128);
  return a == b;
}

bool IsHashable(const Value& key) {
  Spend(1);
  if (key.is(Type::kTuple)) return std::ranges::all_of(key.items(), IsHashable);
  return !key.is(Type::kList) && !key.is(Type::kDict) && !key.is(Type::kView);
}

}  // namespace

size_t String::Length() const {
  if (length_ == kNowhere) length_ = CountChars(text_.view());
  return length_;
}

size_t String::Offset(size_t index) const {
  if (Length() == text_.size()) return index;
  if (index == Length()) return text_.size();
  if (offsets_.empty()) {
    SpendOnScan(text_.size());
    for (size_t at = 0, i = 0; at < text_.size(); NextChar(text_.view(), at), ++i) {
      if (i % kStride == 0) offsets_.push_back(at);
    }
  }
  size_t at = offsets_[index / kStride];
  for (size_t i = 0; i < index % kStride; ++i) NextChar(text_.view(), at);
  return at;
}

void String::Append(const Text& more) {
  text_.Append(more);
  length_ = kNowhere;
  offsets_.clear();
}

Value::Value(Text text, bool markup)
    : type_(Type::kString), markup_(markup), object_(MakeShared<String>(std::move(text))) {}

Value::Value(Values items, Type type) : type_(type) {
  Spend(items.size() / 4);
  for (const Value& item : items) RecordDepthOf(item);
  object_ = MakeShared<Sequence>(std::move(items));
}

Value::Value(Dict dict) : type_(Type::kDict) {
  for (const auto& [key, value] : dict.entries()) {
    RecordDepthOf(key);
    RecordDepthOf(value);
  }
  object_ = MakeShared<Dict>(std::move(dict));
}

Value Value::Undefined(const Value& name) {
  Value value;
  if (name.is(Type::kString)) value.object_ = name.object_;
  return value;
}

Value Value::Float(double number) {
  Value value(Type::kFloat, 0);
  value.float_ = number;
  return value;
}

Value Value::Namespace(Dict& attributes) {
  Value value(Type::kNamespace, 0);
  value.object_ = std::shared_ptr<void>(std::shared_ptr<void>(), &attributes);
  return value;
}

Value Value::OfLoop(std::shared_ptr<Loop> loop, const Value& source) {
  Value value(Type::kLoop, 0);
  value.RecordDepthOf(source);
  value.object_ = std::move(loop);
  return value;
}

Value Value::Callable(Function function, const Value& held) {
  // The second member stands for the function's captures, which it allocates unmetered.
  using Padded = std::pair<Function, std::array<char, 2 * sizeof(Value)>>;
  Value value(Type::kFunction, 0);
  value.RecordDepthOf(held);
  const auto padded = MakeShared<Padded>();
  padded->first = std::move(function);
  value.object_ = std::shared_ptr<void>(padded, &padded->first);
  return value;
}

void Value::RecordDepthOf(const Value& inner) {
  depth_ = std::max(depth_, inner.depth_ + 1);
  if (depth_ > kMaxValueDepth) Fail("a value nests deeper than ", kMaxValueDepth, " levels");
}

bool Value::Truth() const {
  if (is(Type::kUndefined) || is(Type::kNone)) return false;
  if (is_integral()) return integer_ != 0;
  if (is(Type::kFloat)) return float_ != 0;
  if (is(Type::kString)) return !view().empty();
  if (is_indexable() || is(Type::kView) || is(Type::kDict)) return Length() > 0;
  return true;
}

std::string_view Value::TypeName() const {
  static constexpr std::string_view kNames[] = {
      "an undefined value", "none",   "a boolean",   "an integer", "a float",
      "a string",           "a list", "a tuple",     "a range",    "a view of a dict",
      "a generator",        "a dict", "a namespace", "a loop",     "a function"};
  return kNames[static_cast<int>(type_)];
}

void Value::FailAsNot(std::string_view expected) const {
  if (is(Type::kUndefined) && object_ != nullptr) {
    Fail("'", static_cast<const String*>(object_.get())->text().view(), "' is undefined");
  }
  Fail("expected ", expected, " but got ", TypeName());
}

template <typename T>
T& Value::As(bool fits, std::string_view expected) const {
  if (!fits) FailAsNot(expected);
  return *static_cast<T*>(object_.get());
}

Int Value::integer() const {
  if (!is_integral()) FailAsNot("an integer");
  return integer_;
}

int64_t Value::index() const {
  constexpr Int kFar = Int{1} << 60;
  return static_cast<int64_t>(std::clamp(integer(), -kFar, kFar));
}

double Value::number() const {
  if (!is_number()) FailAsNot("a number");
  return is_integral() ? static_cast<double>(integer_) : float_;
}

const String& Value::string() const { return As<String>(is(Type::kString), "a string"); }
const Values& Value::items() const { return As<Sequence>(has_items(), "a list").items; }
const Dict& Value::dict() const { return As<Dict>(is(Type::kDict), "a dict"); }
Dict& Value::attributes() const { return As<Dict>(is(Type::kNamespace), "a namespace"); }
Loop& Value::loop() const { return As<Loop>(is(Type::kLoop), "a loop"); }
const Function& Value::function() const { return As<Function>(is(Type::kFunction), "a function"); }

Value Value::Iterate() const {
  if (has_items() && !is(Type::kGenerator)) return *this;
  Values all;
  if (is(Type::kGenerator)) {
    while (std::optional<Value> item = Next()) all.push_back(*std::move(item));
  } else if (is(Type::kDict)) {
    for (const auto& entry : dict().entries()) all.push_back(entry.first);
  } else if (is(Type::kString)) {
    for (size_t end = 0; end < text().size();) {
      const size_t begin = end;
      NextChar(view(), end);
      all.emplace_back(text().Sub(begin, end));
    }
  } else if (!is(Type::kUndefined)) {
    FailAsNot("something to iterate over");
  }
  return Value(std::move(all));
}

std::optional<Value> Value::Next() const {
  auto& sequence = As<Sequence>(is(Type::kGenerator), "a generator");
  if (sequence.taken == sequence.items.size()) return std::nullopt;
  return sequence.items[sequence.taken++];
}

size_t Value::Length() const {
  if (is(Type::kUndefined)) return 0;
  if (is(Type::kString)) return string().Length();
  if (is(Type::kDict)) return dict().entries().size();
  if (!is_indexable() && !is(Type::kView)) FailAsNot("something with a length");
  return items().size();
}

void Value::Append(const Text& more) {
  if (object_.use_count() > 1) object_ = MakeShared<String>(text());
  As<String>(is(Type::kString), "a string").Append(more);
}

size_t Dict::Position(const Value& key) const {
  if (key.is(Type::kString)) {
    const std::string_view name = key.view();
    if (entries_.size() > kMaxScanned) {
      Spend(1 + name.size() / 16);
      const auto found = positions_.find(name);
      return found == positions_.end() ? kNowhere : found->second;
    }
    for (size_t i = 0; i < entries_.size(); ++i) {
      const Value& other = entries_[i].first;
      if (other.is(Type::kString) && SameBytes(other.view(), name)) return i;
    }
    return kNowhere;
  }
  if (!IsHashable(key)) Fail(key.TypeName(), " cannot be the key of a dict");
  for (size_t i = 0; i < entries_.size(); ++i) {
    if (Equal(entries_[i].first, key)) return i;
  }
  return kNowhere;
}

const Value* Dict::Find(const Value& key) const {
  const size_t position = Position(key);
  return position == kNowhere ? nullptr : &entries_[position].second;
}

void Dict::Set(Value key, Value value) {
  if (const size_t position = Position(key); position != kNowhere) {
    entries_[position].second = std::move(value);
    return;
  }
  entries_.emplace_back(std::move(key), std::move(value));
  if (entries_.size() <= kMaxScanned) return;
  const size_t indexed = entries_.size() == kMaxScanned + 1 ? 0 : entries_.size() - 1;
  for (size_t i = indexed; i < entries_.size(); ++i) {
    if (entries_[i].first.is(Type::kString)) positions_.emplace(entries_[i].first.view(), i);
  }
}

bool Loop::Reach(size_t position) {
  while (position >= items.size() && next) {
    std::optional<Value> item = next();
    if (!item) break;
    items.push_back(*std::move(item));
  }
  return position < items.size();
}

void Arguments::Bind(const std::string_view* names, const Value** bound, size_t count,
                     size_t required) const {
  if (positional.size() > count) {
    Fail("a call has ", positional.size(), " arguments; it takes at most ", count);
  }
  for (size_t i = 0; i < positional.size(); ++i) bound[i] = &positional[i];
  for (const auto& [name, value] : named.entries()) {
    const size_t i = std::find(names, names + count, name.view()) - names;
    if (i == count || bound[i] != nullptr) Fail("unexpected argument '", name.view(), "'");
    bound[i] = &value;
  }
  for (size_t i = 0; i < required; ++i) {
    if (bound[i] == nullptr) Fail("missing argument '", names[i], "'");
  }
}

bool Equal(const Value& a, const Value& b) {
  Spend(1);
  if (a.is_integral() && b.is_integral()) return a.integer() == b.integer();
  if (a.is_number() && b.is_number()) return a.number() == b.number();
  if (a.type() != b.type()) return false;
  if (a.is(Type::kUndefined) || a.SharesContents(b)) return true;
  if (a.is(Type::kString)) return SameBytes(a.view(), b.view());
  if (a.is_indexable()) return std::ranges::equal(a.items(), b.items(), Equal);
  if (a.is(Type::kView)) return std::ranges::is_permutation(a.items(), b.items(), Equal);
  return a.is(Type::kDict) && a.Length() == b.Length() &&
         std::ranges::all_of(a.dict().entries(), [&b](const Dict::Entry& entry) {
           const Value* other = b.dict().Find(entry.first);
           return other != nullptr && Equal(entry.second, *other);
         });
}

bool Less(const Value& a, const Value& b) {
  Spend(1);
  if (a.is_integral() && b.is_integral()) return a.integer() < b.integer();
  if (a.is_number()) return a.number() < b.number();
  if (a.is(Type::kString)) {
    Spend(std::min(a.text().size(), b.text().size()) / 128);
    return a.view() < b.view();
  }
  if (!a.is(Type::kList) && !a.is(Type::kTuple)) a.FailAsNot("something with an order");
  if (a.type() != b.type()) b.FailAsNot(a.TypeName());
  const auto [in_a, in_b] = std::ranges::mismatch(a.items(), b.items(), Equal);
  return in_b != b.items().end() && (in_a == a.items().end() || Less(*in_a, *in_b));
}

Values Pairs(const Dict& dict) {
  Values pairs;
  pairs.reserve(dict.entries().size());
  for (const auto& [key, value] : dict.entries()) {
    pairs.emplace_back(Values{key, value}, Type::kTuple);
  }
  return pairs;
}

}  // namespace tandem::jinja
