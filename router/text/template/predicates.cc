// Jinja's tests, as in `x is defined`.

#include <map>

#include "router/text/template/adapters.h"
#include "router/text/template/builtins.h"

namespace tandem::jinja {
namespace {

template <Type... kTypes>
bool IsOfType(const Value& operand, const Arguments& arguments) {
  arguments.ExpectNone();
  return (operand.is(kTypes) || ...);
}

template <Word kOperator>
bool Compares(const Value& operand, const Arguments& arguments) {
  return Compare(kOperator.bytes, operand, arguments.Only("other"));
}

template <Word kName>
bool PassesMethod(const Value& operand, const Arguments& arguments) {
  return ByMethod<kName>(operand, arguments).Truth();
}

template <bool kTruth>
bool IsBool(const Value& operand) {
  return operand.is(Type::kBool) && operand.Truth() == kTruth;
}

template <int kRemainder>
bool HasParity(const Value& operand) {
  return Equal(Arithmetic("%", operand, Value::Integer(2)), Value::Integer(kRemainder));
}

bool IsDefined(const Value& operand) { return !operand.is(Type::kUndefined); }
bool IsEscaped(const Value& operand) { return operand.is_markup(); }

bool IsSequence(const Value& operand) {
  return operand.is_indexable() || operand.is(Type::kString) || operand.is(Type::kDict) ||
         operand.is(Type::kUndefined);
}

bool IsIterable(const Value& operand) {
  return IsSequence(operand) || operand.has_items() || operand.is(Type::kLoop);
}

bool IsDivisible(const Value& operand, const Arguments& arguments) {
  return Equal(Arithmetic("%", operand, arguments.Only("num")), Value::Integer(0));
}

bool IsSame(const Value& operand, const Arguments& arguments) {
  const Value& other = arguments.Only("other");
  return operand.type() == other.type() && IsDefined(operand) && operand.SharesContents(other) &&
         Equal(operand, other);
}

}  // namespace

Test FindTest(std::string_view name) {
  static const auto* const kTests = new std::map<std::string_view, Test>{
      {"!=", Compares<"!=">},
      {"<", Compares<"<">},
      {"<=", Compares<"<=">},
      {"==", Compares<"==">},
      {">", Compares<">">},
      {">=", Compares<">=">},
      {"boolean", IsOfType<Type::kBool>},
      {"callable", IsOfType<Type::kFunction, Type::kLoop, Type::kUndefined>},
      {"defined", Unary<IsDefined>},
      {"divisibleby", IsDivisible},
      {"eq", Compares<"==">},
      {"equalto", Compares<"==">},
      {"escaped", Unary<IsEscaped>},
      {"even", Unary<HasParity<0>>},
      {"false", Unary<IsBool<false>>},
      {"float", IsOfType<Type::kFloat>},
      {"ge", Compares<">=">},
      {"greaterthan", Compares<">">},
      {"gt", Compares<">">},
      {"in", Compares<"in">},
      {"integer", IsOfType<Type::kInt>},
      {"iterable", Unary<IsIterable>},
      {"le", Compares<"<=">},
      {"lessthan", Compares<"<">},
      {"lower", PassesMethod<"islower">},
      {"lt", Compares<"<">},
      {"mapping", IsOfType<Type::kDict>},
      {"ne", Compares<"!=">},
      {"none", IsOfType<Type::kNone>},
      {"number", IsOfType<Type::kBool, Type::kInt, Type::kFloat>},
      {"odd", Unary<HasParity<1>>},
      {"sameas", IsSame},
      {"sequence", Unary<IsSequence>},
      {"string", IsOfType<Type::kString>},
      {"true", Unary<IsBool<true>>},
      {"undefined", IsOfType<Type::kUndefined>},
      {"upper", PassesMethod<"isupper">},
  };
  const auto found = kTests->find(name);
  if (found == kTests->end()) Fail("the test '", name, "' is not supported");
  return found->second;
}

}  // namespace tandem::jinja
