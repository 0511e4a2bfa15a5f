#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>

#include "router/text/template/budget.h"
#include "router/text/template/text.h"

namespace tandem::jinja {

// Wide enough for every integer in JSON, signed or not. Overflow is an error.
using Int = __int128;

enum class Type : uint8_t {
  kUndefined,
  kNone,
  kBool,
  kInt,
  kFloat,
  kString,
  kList,
  kTuple,
  kRange,
  kView,       // A view of a dict's keys, values or items.
  kGenerator,  // From a filter: always true, of no known length, and read once.
  kDict,
  kNamespace,
  kLoop,
  kFunction,
};

class Value;
class Dict;
struct Arguments;
struct Loop;
using Values = Vector<Value>;
using Function = std::function<Value(const Arguments&)>;

// A string that is indexed by character in constant time.
class String {
 public:
  explicit String(Text text) : text_(std::move(text)) {}

  const Text& text() const { return text_; }
  size_t Length() const;
  size_t Offset(size_t index) const;  // The byte offset of a character, or of the end.
  void Append(const Text& more);

 private:
  static constexpr size_t kStride = 16;

  Text text_;
  mutable size_t length_ = kNowhere;
  mutable Vector<uint32_t> offsets_;  // The byte offset of every kStride-th character.
};

// A Python value. Copies share their contents, and only a namespace's contents ever change.
class Value {
 public:
  Value() = default;  // Undefined.
  explicit Value(Text text, bool markup = false);
  explicit Value(Values items, Type type = Type::kList);
  explicit Value(Dict dict);

  // `name` is the variable or key that was missing, for the error if the value is used.
  static Value Undefined(const Value& name);
  static Value None() { return {Type::kNone, 0}; }
  static Value Bool(bool truth) { return {Type::kBool, truth ? 1 : 0}; }
  static Value Integer(Int integer) { return {Type::kInt, integer}; }
  static Value Float(double number);
  static Value Plain(std::string_view bytes) { return Value(Text(bytes)); }
  // The interpreter owns namespaces, so that one which holds itself is still freed.
  static Value Namespace(Dict& attributes);
  static Value OfLoop(std::shared_ptr<Loop> loop, const Value& source);
  // `held` is the deepest value that the function keeps alive.
  static Value Callable(Function function, const Value& held);

  Type type() const { return type_; }
  bool is(Type type) const { return type_ == type; }
  bool is_integral() const { return is(Type::kBool) || is(Type::kInt); }
  bool is_number() const { return is_integral() || is(Type::kFloat); }
  bool is_indexable() const { return type_ >= Type::kList && type_ <= Type::kRange; }
  bool has_items() const { return type_ >= Type::kList && type_ <= Type::kGenerator; }
  // Passed through `safe` or `escape`: adding a plain string to it escapes that string.
  bool is_markup() const { return markup_; }
  bool Truth() const;
  std::string_view TypeName() const;
  bool SharesContents(const Value& other) const { return object_ == other.object_; }

  // Each of these fails on a value of another type.
  Int integer() const;
  int64_t index() const;  // The integer, clamped far beyond every size.
  double number() const;
  const String& string() const;
  const Text& text() const { return string().text(); }
  std::string_view view() const { return text().view(); }
  const Values& items() const;
  const Dict& dict() const;
  Dict& attributes() const;
  Loop& loop() const;
  const Function& function() const;
  [[noreturn]] void FailAsNot(std::string_view expected) const;

  // What a `for` would visit, as a value that has items. Iterating uses up a generator.
  Value Iterate() const;
  // Takes the next item of a generator.
  std::optional<Value> Next() const;
  size_t Length() const;

  // Extends a string, in place if no other value shares it.
  void Append(const Text& more);

 private:
  Value(Type type, Int integer) : type_(type), integer_(integer) {}
  void RecordDepthOf(const Value& inner);
  template <typename T>
  T& As(bool fits, std::string_view expected) const;

  Type type_ = Type::kUndefined;
  bool markup_ = false;
  int depth_ = 0;  // How deeply values nest in it. It is bounded, since destruction recurses.
  double float_ = 0;
  Int integer_ = 0;
  std::shared_ptr<void> object_;
};

// Keeps the order of insertion.
class Dict {
 public:
  using Entry = std::pair<Value, Value>;

  const Vector<Entry>& entries() const { return entries_; }
  const Value* Find(const Value& key) const;
  void Set(Value key, Value value);

 private:
  static constexpr size_t kMaxScanned = 8;

  size_t Position(const Value& key) const;

  Vector<Entry> entries_;
  // The string keys, once there are more than kMaxScanned entries.
  std::map<std::string_view, size_t, std::less<>,
           BudgetAllocator<std::pair<const std::string_view, size_t>>>
      positions_;
};

// The `loop` variable. As in Jinja, a loop's condition sees an item only once the item is needed.
struct Loop {
  // Whether the loop has an item at `position`.
  bool Reach(size_t position);

  std::function<std::optional<Value>()> next;  // Empty once the loop has ended.
  Values items;
  size_t index = 0;
  std::optional<Value> last_changed;
};

struct Arguments {
  // Matches the arguments to the parameters `names`, of which the first `required` have no default.
  // An argument that was left out is null.
  template <size_t N>
  std::array<const Value*, N> Bind(const std::string_view (&names)[N], size_t required = 0) const {
    std::array<const Value*, N> bound{};
    Bind(names, bound.data(), N, required);
    return bound;
  }
  const Value& Only(std::string_view name) const { return *Bind({name}, 1)[0]; }
  void ExpectNone() const { Bind(nullptr, nullptr, 0, 0); }

  Values positional;
  Dict named;

 private:
  void Bind(const std::string_view* names, const Value** bound, size_t count,
            size_t required) const;
};

// For optional arguments.
inline bool IsGiven(const Value* value) { return value != nullptr && !value->is(Type::kNone); }
inline bool IsTrue(const Value* value) { return value != nullptr && value->Truth(); }

// Python's == and <.
bool Equal(const Value& a, const Value& b);
bool Less(const Value& a, const Value& b);

// The (key, value) tuples of a dict.
Values Pairs(const Dict& dict);

}  // namespace tandem::jinja
