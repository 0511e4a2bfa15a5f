#pragma once

#include <string_view>

#include "router/text/template/value.h"

// The operators, methods, filters and tests that a template may use.
namespace tandem::jinja {

// `op` is one of + - * / // % **.
Value Arithmetic(std::string_view op, Value left, const Value& right);

// `op` is one of == != < <= > >= in, or "not in".
bool Compare(std::string_view op, const Value& left, const Value& right);

// object.name and object[key]. As in Jinja, each falls back on the other, then on undefined.
Value GetAttribute(const Value& object, const Value& name);
Value GetItem(const Value& object, const Value& key);

// object[start:stop:step]; a bound that was left out is none.
Value Slice(const Value& object, const Value& start, const Value& stop, const Value& step);

// The method `name` bound to `self`, if its Python type has one. A method that would change `self`
// is undefined, as in transformers' sandbox.
std::optional<Value> FindMethod(const Value& self, const Value& name);

// The strings `parts` with `separator` between them.
Text Join(const Values& parts, const Text& separator);

using Filter = Value (*)(const Value& operand, const Arguments& arguments);
using Test = bool (*)(const Value& operand, const Arguments& arguments);

// These fail on a name that is not supported.
Filter FindFilter(std::string_view name);
Test FindTest(std::string_view name);

}  // namespace tandem::jinja
