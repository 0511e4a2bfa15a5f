#include <algorithm>
#include <cmath>

#include "router/text/template/builtins.h"
#include "router/text/template/patterns.h"

namespace tandem::jinja {
namespace {

// Keeps clear of the most negative Int, so that negation and division cannot overflow.
Int Checked(bool overflowed, const Int& result) {
  constexpr Int kLimit = Int{1} << 126;
  if (overflowed || result >= kLimit || result <= -kLimit) Fail("an integer outgrows 126 bits");
  return result;
}

Int Multiply(Int a, Int b) {
  Int product = 0;
  return Checked(__builtin_mul_overflow(a, b, &product), product);
}

Int IntegerArithmetic(std::string_view op, Int a, Int b) {
  if (op == "+") return Checked(false, a + b);
  if (op == "-") return Checked(false, a - b);
  if (op == "*") return Multiply(a, b);
  if (op == "**") {
    Int power = 1;
    for (; b > 0; b /= 2) {
      Spend(1);
      if (b % 2 == 1) power = Multiply(power, a);
      if (b > 1) a = Multiply(a, a);
    }
    return power;
  }
  const bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
  return op == "%" ? a % b + (rounded_up ? b : 0) : a / b - (rounded_up ? 1 : 0);
}

double FloatArithmetic(std::string_view op, double a, double b) {
  if (op == "+") return a + b;
  if (op == "-") return a - b;
  if (op == "*") return a * b;
  if (op == "/") return a / b;
  if (op == "**") {
    const double power = std::pow(a, b);
    if (!std::isfinite(power)) Fail(a, " ** ", b, " is not a finite real number");
    return power;
  }
  double rest = std::fmod(a, b);
  if (rest != 0 && (rest < 0) != (b < 0)) rest += b;
  return op == "%" ? std::copysign(rest, b) : std::round((a - rest) / b);
}

bool IsListOrTuple(const Value& value) { return value.is(Type::kList) || value.is(Type::kTuple); }

Value Add(Value left, const Value& right) {
  if (left.is(Type::kString)) {
    if (right.is_markup() && !left.is_markup()) left = Value(EscapeHtml(left.text()), true);
    if (left.is_markup() && !right.is_markup()) {
      left.Append(EscapeHtml(right.text()));
    } else {
      left.Append(right.text());
    }
    return left;
  }
  if (!IsListOrTuple(left)) left.FailAsNot("something to add to");
  if (left.type() != right.type()) right.FailAsNot(left.TypeName());
  Values items;
  items.reserve(left.Length() + right.Length());
  items.insert(items.end(), left.items().begin(), left.items().end());
  items.insert(items.end(), right.items().begin(), right.items().end());
  return Value(std::move(items), left.type());
}

Value Repeat(const Value& value, const Value& count) {
  const int64_t times = std::max<int64_t>(count.index(), 0);
  if (value.is(Type::kString)) {
    Text text;
    text.AppendRepeated(value.text(), times);
    return Value(std::move(text), value.is_markup());
  }
  if (!IsListOrTuple(value)) value.FailAsNot("something to multiply");
  Values items;
  for (int64_t i = 0; i < times && value.Truth(); ++i) {
    items.insert(items.end(), value.items().begin(), value.items().end());
  }
  return Value(std::move(items), value.type());
}

bool Contains(const Value& container, const Value& item) {
  if (container.is(Type::kString)) return Find(container.view(), item.view()) != kNowhere;
  if (container.is(Type::kDict)) return container.dict().Find(item) != nullptr;
  const Value all = container.Iterate();
  return std::ranges::any_of(all.items(), [&](const Value& other) { return Equal(item, other); });
}

std::optional<Value> LoopAttribute(Loop& loop, std::string_view name) {
  const size_t index = loop.index;
  if (name == "index0") return Value::Integer(index);
  if (name == "index") return Value::Integer(index + 1);
  if (name == "first") return Value::Bool(index == 0);
  if (name == "last") return Value::Bool(!loop.Reach(index + 1));
  if (name == "previtem" && index > 0) return loop.items[index - 1];
  if (name == "nextitem" && loop.Reach(index + 1)) return loop.items[index + 1];
  if (name == "depth" || name == "depth0") return Value::Integer(name == "depth" ? 1 : 0);
  if (name != "length" && name != "revindex" && name != "revindex0") return std::nullopt;
  loop.Reach(kNowhere);
  const size_t length = loop.items.size();
  return Value::Integer(name == "length" ? length : length - index - (name == "revindex0"));
}

}  // namespace

Value Arithmetic(std::string_view op, Value left, const Value& right) {
  if (!left.is_number() || !right.is_number()) {
    if (op == "*") return left.is_number() ? Repeat(right, left) : Repeat(left, right);
    if (op == "+" && !left.is_number()) return Add(std::move(left), right);
    if (op == "%" && left.is(Type::kString)) return Value(FormatPercent(left.text(), right));
    (left.is_number() ? right : left).FailAsNot("a number");
  }
  if ((op[0] == '/' || op == "%") && !right.Truth()) Fail("division by zero");
  if (left.is_integral() && right.is_integral() && op != "/" &&
      (op != "**" || right.integer() >= 0)) {
    return Value::Integer(IntegerArithmetic(op, left.integer(), right.integer()));
  }
  return Value::Float(FloatArithmetic(op, left.number(), right.number()));
}

bool Compare(std::string_view op, const Value& left, const Value& right) {
  if (op == "==") return Equal(left, right);
  if (op == "!=") return !Equal(left, right);
  if (op == "in") return Contains(right, left);
  if (op == "not in") return !Contains(right, left);
  const bool strictly = op[0] == '<' ? Less(left, right) : Less(right, left);
  return strictly || (op.ends_with('=') && Equal(left, right));
}

Value GetAttribute(const Value& object, const Value& name) {
  if (object.is(Type::kUndefined)) object.FailAsNot("something with attributes or items");
  if (std::optional<Value> method = FindMethod(object, name)) return *std::move(method);
  if (object.is(Type::kDict) || object.is(Type::kNamespace)) {
    const Dict& dict = object.is(Type::kDict) ? object.dict() : object.attributes();
    if (const Value* found = dict.Find(name)) return *found;
  } else if (object.is(Type::kLoop)) {
    if (std::optional<Value> found = LoopAttribute(object.loop(), name.view())) return *found;
  }
  return Value::Undefined(name);
}

Value GetItem(const Value& object, const Value& key) {
  if (object.is(Type::kUndefined)) object.FailAsNot("something with attributes or items");
  if (object.is(Type::kDict) && !key.is(Type::kList) && !key.is(Type::kDict)) {
    if (const Value* found = object.dict().Find(key)) return *found;
  } else if (key.is_integral() && (object.is_indexable() || object.is(Type::kString))) {
    const auto length = static_cast<int64_t>(object.Length());
    const int64_t i = key.index() + (key.index() < 0 ? length : 0);
    if (i < 0 || i >= length) return {};
    if (object.is_indexable()) return object.items()[i];
    return Value(object.text().Sub(object.string().Offset(i), object.string().Offset(i + 1)));
  }
  return key.is(Type::kString) ? GetAttribute(object, key) : Value();
}

Value Slice(const Value& object, const Value& start, const Value& stop, const Value& step) {
  if (!object.is_indexable() && !object.is(Type::kString)) object.FailAsNot("something to slice");
  const auto length = static_cast<int64_t>(object.Length());
  const int64_t stride = step.is(Type::kNone) ? 1 : step.index();
  if (stride == 0) Fail("a slice's step is zero");
  const int64_t low = stride > 0 ? 0 : -1;
  const int64_t high = length + low;
  const auto place = [&](const Value& bound, int64_t otherwise) {
    if (bound.is(Type::kNone)) return otherwise;
    return std::clamp(bound.index() + (bound.index() < 0 ? length : 0), low, high);
  };
  const int64_t begin = place(start, stride > 0 ? low : high);
  const int64_t end = place(stop, stride > 0 ? high : low);
  const auto inside = [&](int64_t i) { return stride > 0 ? i < end : i > end; };
  if (object.is_indexable()) {
    Values items;
    items.reserve(inside(begin) ? (end - begin) / stride + 1 : 0);
    for (int64_t i = begin; inside(i); i += stride) items.push_back(object.items()[i]);
    return Value(std::move(items), object.type());
  }
  const String& string = object.string();
  const int64_t run = stride == 1 ? end - begin : 1;
  Text text;
  for (int64_t i = begin; inside(i); i += stride * run) {
    text.Append(string.text(), string.Offset(i), string.Offset(i + run));
  }
  return Value(std::move(text), object.is_markup());
}

}  // namespace tandem::jinja
