#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tandem::jinja {

enum class TokenKind { kText, kPrint, kTag, kClose, kName, kString, kInt, kFloat, kSymbol, kEnd };

// kPrint is "{{" and kTag is "{%"; kClose ends either. White space control is already applied, and
// the escapes of a kString are decoded.
struct Token {
  TokenKind kind;
  std::string text;
  int line;
};

// The last token is kEnd. Throws Error.
std::vector<Token> Lex(std::string_view source);

// The comments list each node's children. `name` is an index into Program::strings.
enum class Op {
  // Expressions.
  kAbsent,  // An optional child that was left out.
  kNone,
  kBool,
  kInt,
  kFloat,
  kString,       // The string is `name`.
  kVariable,     // `name`.
  kList,         // items...
  kTuple,        // items...
  kDict,         // key, value, key, value...
  kAttribute,    // object; `name`.
  kItem,         // object, key.
  kSlice,        // object, start?, stop?, step?.
  kCall,         // function, arguments...
  kFilter,       // operand, arguments...; `name`.
  kTest,         // operand, arguments...; `name`.
  kKeyword,      // value; `name`. As an argument, or as a parameter whose default may be absent.
  kSpread,       // The list of a *argument.
  kSpreadNamed,  // The dict of a **argument.
  kConditional,  // condition, then, else?.
  kOr,           // left, right.
  kAnd,          // left, right.
  kNot,          // operand.
  kSign,         // operand; `name` is + or -.
  kArithmetic,   // left, right; `name` is the operator.
  kConcat,       // parts...
  kCompare,      // first, kKeyword...: each names an operator and holds its right operand.
  kCapture,      // kBlock: the text that it prints.
  kMacro,        // kBlock, kKeyword parameters...; `name`.

  // Statements. Any expression is one too, and prints its value.
  kText,   // The text is `name`.
  kBlock,  // statements...
  kIf,     // condition, kBlock, condition, kBlock..., and maybe one more kBlock.
  kFor,    // target, items, condition?, kBlock, else kBlock?.
  kSet,    // target, value. A target is a kVariable, a kAttribute of one, or a kTuple of targets.
  kWith,   // kBlock, kSet...
  kBreak,
  kContinue,
};

struct Node {
  bool absent() const { return op == Op::kAbsent; }

  Op op = Op::kAbsent;
  int line = 0;
  int name = 0;
  int depth = 0;
  int64_t integer = 0;  // Of a kBool or kInt. In a kMacro, bit N: its body uses the KnownName N.
  double number = 0;
  std::vector<Node> children;
};

// The first entries of Program::strings.
enum KnownName { kLoopName, kCallerName, kVarargsName, kKwargsName };

// Never changes once parsed, so any number of threads may run it.
struct Program {
  Node body;
  std::vector<std::string> strings;  // Distinct.
};

// Throws Error.
Program Parse(std::string_view source);

}  // namespace tandem::jinja
