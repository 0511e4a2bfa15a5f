#include "router/text/template/interpreter.h"

#include <list>

#include "absl/cleanup/cleanup.h"
#include "router/text/template/builtins.h"
#include "router/text/template/format.h"
#include "router/text/template/patterns.h"

namespace tandem::jinja {
namespace {

constexpr int64_t kMaxRange = 100'000;  // As in Jinja's sandbox.

void CheckNames(const Program& program, const Node& node, bool conditional) {
  usage.line = node.line;
  if (!conditional && node.op == Op::kFilter) FindFilter(program.strings[node.name]);
  if (!conditional && node.op == Op::kTest) FindTest(program.strings[node.name]);
  if (node.op == Op::kIf || node.op == Op::kConditional) conditional = true;
  for (const Node& child : node.children) CheckNames(program, child, conditional);
}

Value Range(const Arguments& arguments) {
  const auto [first, second, third] = arguments.Bind({"start", "stop", "step"}, 1);
  const Int stop = (second != nullptr ? second : first)->integer();
  const Int step = third != nullptr ? third->integer() : 1;
  if (step == 0) Fail("a range's step is zero");
  Values items;
  for (Int i = second != nullptr ? first->integer() : 0; step > 0 ? i < stop : i > stop;
       i += step) {
    if (items.size() == kMaxRange) Fail("a range has more than ", kMaxRange, " items");
    items.push_back(Value::Integer(i));
  }
  return Value(std::move(items), Type::kRange);
}

// Python's dict(...).
Dict MakeDict(const Arguments& arguments) {
  if (arguments.positional.size() > 1) Fail("a dict is made from at most one value");
  Dict dict;
  for (const Value& source : arguments.positional) {
    if (source.is(Type::kDict)) {
      dict = source.dict();
      continue;
    }
    for (const Value pairs = source.Iterate(); const Value& item : pairs.items()) {
      const Value pair = item.Iterate();
      if (pair.Length() != 2) Fail("a dict is made from pairs");
      dict.Set(pair.items()[0], pair.items()[1]);
    }
  }
  for (const auto& [name, value] : arguments.named.entries()) dict.Set(name, value);
  return dict;
}

[[noreturn]] Value RaiseException(const Arguments& arguments) {
  throw Error{std::string(Str(arguments.Only("message")).view()), usage.line, /*raised=*/true};
}

// The variables of the template, a macro call, a block or one iteration of a loop.
struct Scope {
  explicit Scope(std::shared_ptr<Scope> outer) : outer(std::move(outer)) {}

  Value* Find(int name) {
    Spend(variables.size() / 32);
    for (auto& [other, value] : variables) {
      if (other == name) return &value;
    }
    return nullptr;
  }

  void Set(int name, Value value) {
    if (Value* old = Find(name)) {
      *old = std::move(value);
    } else {
      variables.emplace_back(name, std::move(value));
    }
  }

  std::shared_ptr<Scope> outer;
  Vector<std::pair<int, Value>> variables;
};
using ScopePtr = std::shared_ptr<Scope>;

enum class Flow { kNext, kBreak, kContinue };

// One render.
class Interpreter {
 public:
  Interpreter(const Program& program, const Dict& variables, int64_t unix_time)
      : program_(program),
        variables_(variables),
        unix_time_(unix_time),
        strings_(program.strings.size()) {}

  Text Capture(const Node& block, const ScopePtr& scope) {
    Text out;
    Execute(block, scope, out);
    return out;
  }

 private:
  // Each render makes its own values of the program's strings, so that threads share none.
  const Value& StringOf(const Node& node) {
    Value& string = strings_[node.name];
    if (string.is(Type::kUndefined)) string = Value::Plain(NameOf(node));
    return string;
  }
  std::string_view NameOf(const Node& node) const { return program_.strings[node.name]; }

  Flow Execute(const Node& node, const ScopePtr& scope, Text& out) {
    const RecursionGuard guard;
    usage.line = node.line;
    const std::vector<Node>& parts = node.children;
    switch (node.op) {
      case Op::kText:
        out.Append(NameOf(node));
        return Flow::kNext;
      case Op::kBlock:
        for (const Node& statement : parts) {
          if (const Flow flow = Execute(statement, scope, out); flow != Flow::kNext) return flow;
        }
        return Flow::kNext;
      case Op::kIf:
        for (size_t i = 0; i + 1 < parts.size(); i += 2) {
          if (Evaluate(parts[i], scope).Truth()) return Execute(parts[i + 1], scope, out);
        }
        return parts.size() % 2 == 1 ? Execute(parts.back(), scope, out) : Flow::kNext;
      case Op::kFor:
        return For(node, scope, out);
      case Op::kSet:
        Assign(parts[0], Evaluate(parts[1], scope), *scope);
        return Flow::kNext;
      case Op::kWith: {
        const ScopePtr inner = MakeShared<Scope>(scope);
        for (size_t i = 1; i < parts.size(); ++i) {
          Assign(parts[i].children[0], Evaluate(parts[i].children[1], scope), *inner);
        }
        return Execute(parts[0], inner, out);
      }
      case Op::kBreak:
        return Flow::kBreak;
      case Op::kContinue:
        return Flow::kContinue;
      default:
        AppendStr(Evaluate(node, scope), out);
        return Flow::kNext;
    }
  }

  Flow For(const Node& node, const ScopePtr& scope, Text& out) {
    const Node& target = node.children[0];
    const Node& condition = node.children[2];
    Value source = Evaluate(node.children[1], scope);
    if (!source.is(Type::kGenerator)) source = source.Iterate();
    const auto loop = MakeShared<Loop>();
    // A namespace may keep the loop after this call has returned.
    const absl::Cleanup detach = [&loop] {
      loop->next = nullptr;
      loop->last_changed.reset();
    };
    size_t taken = 0;
    const auto take = [&]() -> std::optional<Value> {
      if (source.is(Type::kGenerator)) return source.Next();
      if (taken == source.items().size()) return std::nullopt;
      return source.items()[taken++];
    };
    loop->next = [&]() -> std::optional<Value> {
      while (std::optional<Value> item = take()) {
        if (condition.absent()) return item;
        const ScopePtr inner = MakeShared<Scope>(scope);
        Assign(target, *item, *inner);
        if (Evaluate(condition, inner).Truth()) return item;
      }
      return std::nullopt;
    };
    const Value loop_variable = Value::OfLoop(loop, source);
    // Jinja runs the else branch unless some iteration reached the end of the body.
    bool finished_an_iteration = false;
    for (size_t i = 0; loop->Reach(i); ++i) {
      loop->index = i;
      const ScopePtr inner = MakeShared<Scope>(scope);
      inner->variables.reserve(4);
      inner->Set(kLoopName, loop_variable);
      Assign(target, loop->items[i], *inner);
      const Flow flow = Execute(node.children[3], inner, out);
      if (flow == Flow::kBreak) break;
      finished_an_iteration |= flow == Flow::kNext;
    }
    if (finished_an_iteration || node.children[4].absent()) return Flow::kNext;
    return Execute(node.children[4], MakeShared<Scope>(scope), out);
  }

  void Assign(const Node& target, Value value, Scope& scope) {
    Spend(1);
    if (target.op == Op::kVariable) return scope.Set(target.name, std::move(value));
    if (target.op == Op::kAttribute) {
      return Variable(target.children[0], scope)
          .attributes()
          .Set(StringOf(target), std::move(value));
    }
    const Value all = value.Iterate();
    if (all.Length() != target.children.size()) {
      Fail("cannot unpack ", all.Length(), " values into ", target.children.size(), " names");
    }
    for (size_t i = 0; i < all.Length(); ++i) Assign(target.children[i], all.items()[i], scope);
  }

  Value Variable(const Node& node, Scope& innermost) {
    size_t hops = 0;
    for (Scope* scope = &innermost; scope != nullptr; scope = scope->outer.get()) {
      if (++hops % 8 == 0) Spend(1);
      if (const Value* value = scope->Find(node.name)) return *value;
    }
    if (const Value* value = variables_.Find(StringOf(node))) return *value;
    Function function = GlobalFunction(NameOf(node));
    return function ? Value::Callable(std::move(function), Value())
                    : Value::Undefined(StringOf(node));
  }

  Function GlobalFunction(std::string_view name) {
    if (name == "range") return Range;
    if (name == "raise_exception") return RaiseException;
    if (name == "dict") return [](const Arguments& given) { return Value(MakeDict(given)); };
    if (name == "namespace") {
      return [this](const Arguments& given) {
        return Value::Namespace(namespaces_.emplace_back(MakeDict(given)));
      };
    }
    if (name == "strftime_now") {
      return [this](const Arguments& given) {
        return Value(FormatTime(given.Only("format").text(), unix_time_));
      };
    }
    if (name == "cycler" || name == "joiner" || name == "lipsum") {
      return
          [name](const Arguments&) -> Value { Fail("the function '", name, "' is not supported"); };
    }
    return nullptr;
  }

  Value Evaluate(const Node& node, const ScopePtr& scope) {
    const RecursionGuard guard;
    const int outer_line = std::exchange(usage.line, node.line);
    Value value = Compute(node, scope);
    usage.line = outer_line;
    return value;
  }

  Value Compute(const Node& node, const ScopePtr& scope) {
    const auto part = [&](size_t i) { return Evaluate(node.children[i], scope); };
    switch (node.op) {
      case Op::kBool:
        return Value::Bool(node.integer != 0);
      case Op::kInt:
        return Value::Integer(node.integer);
      case Op::kFloat:
        return Value::Float(node.number);
      case Op::kString:
        return StringOf(node);
      case Op::kVariable:
        return Variable(node, *scope);
      case Op::kAttribute:
        return GetAttribute(part(0), StringOf(node));
      case Op::kConditional:
        if (part(0).Truth()) return part(1);
        return node.children[2].absent() ? Value() : part(2);
      case Op::kOr:
      case Op::kAnd: {
        Value left = part(0);
        return left.Truth() == (node.op == Op::kOr) ? std::move(left) : part(1);
      }
      case Op::kNot:
        return Value::Bool(!part(0).Truth());
      case Op::kItem:
      case Op::kArithmetic: {
        Value left = part(0);
        const Value right = part(1);
        if (node.op == Op::kItem) return GetItem(left, right);
        return Arithmetic(NameOf(node), std::move(left), right);
      }
      case Op::kCompare:
        return Value::Bool(CompareChain(node, scope));
      case Op::kCall:
      case Op::kFilter:
      case Op::kTest:
        return Call(node, scope);
      case Op::kNone:
      case Op::kAbsent:
        return Value::None();
      default:
        return Construct(node, scope);
    }
  }

  // This is separate from Compute, to keep the stack frames of deep recursion small.
  [[gnu::noinline]] Value Construct(const Node& node, const ScopePtr& scope) {
    if (node.op == Op::kCapture) return Value(Capture(node.children[0], MakeShared<Scope>(scope)));
    if (node.op == Op::kMacro) {
      const ScopePtr& home = closures_.emplace_back(scope);
      return Value::Callable(
          [this, &node, &home](const Arguments& given) { return CallMacro(node, home, given); },
          Value());
    }
    Values parts;
    parts.reserve(node.children.size());
    for (const Node& child : node.children) parts.push_back(Evaluate(child, scope));
    if (node.op == Op::kSlice) return Slice(parts[0], parts[1], parts[2], parts[3]);
    if (node.op == Op::kSign) {
      if (!parts[0].is_number()) parts[0].FailAsNot("a number");
      return Arithmetic("*", parts[0], Value::Integer(NameOf(node) == "-" ? -1 : 1));
    }
    if (node.op == Op::kConcat) {
      Text text;
      for (const Value& part : parts) AppendStr(part, text);
      return Value(std::move(text));
    }
    if (node.op == Op::kDict) {
      Dict dict;
      for (size_t i = 0; i < parts.size(); i += 2) dict.Set(parts[i], parts[i + 1]);
      return Value(std::move(dict));
    }
    return Value(std::move(parts), node.op == Op::kList ? Type::kList : Type::kTuple);
  }

  [[gnu::noinline]] bool CompareChain(const Node& node, const ScopePtr& scope) {
    Value left = Evaluate(node.children[0], scope);
    for (size_t i = 1; i < node.children.size(); ++i) {
      Value right = Evaluate(node.children[i].children[0], scope);
      if (!Compare(NameOf(node.children[i]), left, right)) return false;
      left = std::move(right);
    }
    return true;
  }

  [[gnu::noinline]] Value Call(const Node& node, const ScopePtr& scope) {
    const Value first = Evaluate(node.children[0], scope);
    Arguments arguments;
    for (size_t i = 1; i < node.children.size(); ++i) {
      AddArgument(node.children[i], scope, arguments);
    }
    if (node.op == Op::kFilter) return FindFilter(NameOf(node))(first, arguments);
    if (node.op == Op::kTest) return Value::Bool(FindTest(NameOf(node))(first, arguments));
    if (first.is(Type::kUndefined) && node.children[0].op == Op::kAttribute) {
      Fail("the method '", NameOf(node.children[0]), "' does not exist, or would change its value");
    }
    return first.function()(arguments);
  }

  void AddArgument(const Node& node, const ScopePtr& scope, Arguments& arguments) {
    if (node.op == Op::kKeyword) {
      arguments.named.Set(StringOf(node), Evaluate(node.children[0], scope));
    } else if (node.op == Op::kSpread) {
      const Value all = Evaluate(node.children[0], scope).Iterate();
      Spend(all.Length());
      for (const Value& item : all.items()) arguments.positional.push_back(item);
    } else if (node.op == Op::kSpreadNamed) {
      const Value all = Evaluate(node.children[0], scope);
      for (const auto& [name, value] : all.dict().entries()) {
        if (!name.is(Type::kString)) name.FailAsNot("the name of an argument");
        arguments.named.Set(name, value);
      }
    } else {
      arguments.positional.push_back(Evaluate(node, scope));
    }
  }

  Value CallMacro(const Node& macro, const ScopePtr& home, const Arguments& arguments) {
    const ScopePtr scope = MakeShared<Scope>(home);
    BindParameters(macro, arguments, scope);
    return Value(Capture(macro.children[0], scope));
  }

  [[gnu::noinline]] void BindParameters(const Node& macro, const Arguments& arguments,
                                        const ScopePtr& scope) {
    // A parameter of the same name hides `caller`, `varargs` or `kwargs`.
    const auto collects = [&](KnownName name) {
      return (macro.integer >> name & 1) != 0 && scope->Find(name) == nullptr;
    };
    const Values& positional = arguments.positional;
    const size_t count = macro.children.size() - 1;
    Dict used;
    for (size_t i = 0; i < count; ++i) {
      Spend(1);
      const Node& parameter = macro.children[i + 1];
      const Value& name = StringOf(parameter);
      if (i < positional.size()) {
        scope->Set(parameter.name, positional[i]);
      } else if (const Value* named = arguments.named.Find(name)) {
        scope->Set(parameter.name, *named);
        used.Set(name, Value());
      } else {
        scope->Set(parameter.name, Value::Undefined(name));
        const Node& otherwise = parameter.children[0];
        if (!otherwise.absent()) scope->Set(parameter.name, Evaluate(otherwise, scope));
      }
    }
    Dict others;
    for (const auto& [name, value] : arguments.named.entries()) {
      if (used.Find(name) != nullptr) continue;
      if (name.view() == "caller" && collects(kCallerName)) {
        scope->Set(kCallerName, value);
      } else if (collects(kKwargsName)) {
        others.Set(name, value);
      } else {
        Fail("the macro '", NameOf(macro), "' got the unexpected argument '", name.view(), "'");
      }
    }
    if (collects(kKwargsName)) scope->Set(kKwargsName, Value(std::move(others)));
    if (collects(kVarargsName)) {
      Values rest(positional.begin() + std::min(count, positional.size()), positional.end());
      scope->Set(kVarargsName, Value(std::move(rest), Type::kTuple));
    } else if (positional.size() > count) {
      Fail("the macro '", NameOf(macro), "' takes at most ", count, " arguments");
    }
  }

  const Program& program_;
  const Dict& variables_;
  const int64_t unix_time_;
  Values strings_;
  // Owned here and not by their values, which would form cycles.
  std::list<Dict, BudgetAllocator<Dict>> namespaces_;
  std::list<ScopePtr, BudgetAllocator<ScopePtr>> closures_;
};

}  // namespace

Program Compile(std::string_view source) {
  Program program = Parse(source);
  CheckNames(program, program.body, /*conditional=*/false);
  return program;
}

Text Run(const Program& program, const Dict& variables, int64_t unix_time) {
  return Interpreter(program, variables, unix_time)
      .Capture(program.body, MakeShared<Scope>(nullptr));
}

}  // namespace tandem::jinja
