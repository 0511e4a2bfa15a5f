#include <algorithm>
#include <charconv>
#include <map>
#include <utility>

#include "router/text/template/budget.h"
#include "router/text/template/syntax.h"

namespace tandem::jinja {
namespace {

using Words = std::initializer_list<std::string_view>;

// Recursive guard over Jinja's grammar, from statements down to the tightest operators.
class Parser {
 public:
  explicit Parser(std::vector<Token> tokens) : tokens_(std::move(tokens)) {
    for (const char* name : {"loop", "caller", "varargs", "kwargs"}) Intern(name);
  }

  Program Run() && {
    Node body = Statements({});
    return {std::move(body), std::move(strings_)};
  }

 private:
  // Bounds the parser's own recursion.
  class Level {
   public:
    explicit Level(Parser& parser) : depth_(parser.depth_) { parser.CheckDepth(++depth_); }
    ~Level() { --depth_; }
    Level(const Level&) = delete;
    Level& operator=(const Level&) = delete;

   private:
    int& depth_;
  };

  void CheckDepth(int depth) const {
    if (depth > kMaxSyntaxDepth) {
      FailAt(Peek().line, "the template nests deeper than ", kMaxSyntaxDepth, " levels");
    }
  }

  const Token& Peek(size_t ahead = 0) const {
    return tokens_[std::min(at_ + ahead, tokens_.size() - 1)];
  }
  bool At(TokenKind kind) const { return Peek().kind == kind; }
  bool At(std::string_view word, size_t ahead = 0) const {
    const Token& token = Peek(ahead);
    return (token.kind == TokenKind::kName || token.kind == TokenKind::kSymbol) &&
           token.text == word;
  }
  bool AtAny(Words words) const {
    return std::ranges::any_of(words, [this](std::string_view word) { return At(word); });
  }
  bool Take(std::string_view word) {
    if (!At(word)) return false;
    ++at_;
    return true;
  }
  [[noreturn]] void Unexpected(std::string_view expected) const {
    FailAt(Peek().line, "expected ", expected, " but found '", Peek().text, "'");
  }
  void Expect(std::string_view word) {
    if (!Take(word)) Unexpected(absl::StrCat("'", word, "'"));
  }
  void Close() {
    if (!At(TokenKind::kClose)) Unexpected("the end of the tag");
    ++at_;
  }

  int Intern(const std::string& text) {
    const auto [entry, added] = names_.emplace(text, strings_.size());
    if (added) strings_.push_back(text);
    return entry->second;
  }
  int TakeText() { return Intern(tokens_[at_++].text); }
  int Name() {
    if (!At(TokenKind::kName)) Unexpected("a name");
    return TakeText();
  }

  void Add(Node& parent, Node child) const {
    parent.depth = std::max(parent.depth, child.depth + 1);
    CheckDepth(parent.depth);
    parent.children.push_back(std::move(child));
  }
  // A node on the line of the last token taken.
  Node Make(Op op, int name = 0) const {
    return {.op = op, .line = tokens_[at_ == 0 ? 0 : at_ - 1].line, .name = name};
  }
  Node Wrap(Op op, Node first, int name = 0) const {
    Node node = Make(op, name);
    Add(node, std::move(first));
    return node;
  }

  // Parses up to a tag named in `ends`, and stops before its name; with none, up to the end.
  Node Statements(Words ends) {
    const Level level(*this);
    Node block = Make(Op::kBlock);
    while (!At(TokenKind::kEnd)) {
      if (At(TokenKind::kText)) {
        Add(block, Make(Op::kText, TakeText()));
        continue;
      }
      const bool prints = tokens_[at_++].kind == TokenKind::kPrint;
      if (!prints && AtAny(ends)) return block;
      Add(block, prints ? Tuple() : Statement());
      Close();
    }
    if (ends.size() > 0) FailAt(block.line, "this block is never closed by '", ends.end()[-1], "'");
    return block;
  }

  Node Body(Words ends) {
    Take(":");
    Close();
    return Statements(ends);
  }

  // Parses a body whose output becomes a value. `break` and `continue` in it cannot reach a loop
  // around it.
  Node DetachedBody(std::string_view end) {
    const bool in_loop = std::exchange(in_loop_, false);
    Node body = Body({end});
    ++at_;
    in_loop_ = in_loop;
    return body;
  }

  Node Statement() {
    if (Take("if")) return If();
    if (Take("for")) return For();
    if (Take("set")) return Set();
    if (Take("with")) return With();
    if (Take("call")) return CallBlock();
    if (Take("print")) return Expression();
    if (Take("generation")) return Wrap(Op::kCapture, DetachedBody("endgeneration"));
    if (Take("filter")) return Captured(Filter(Node()), "endfilter");
    if (Take("macro")) {
      const int name = Name();
      Node set = Wrap(Op::kSet, Make(Op::kVariable, name));
      Expect("(");
      Add(set, Macro(name, Parameters(), "endmacro"));
      return set;
    }
    if (AtAny({"break", "continue"})) {
      if (!in_loop_) FailAt(Peek().line, "'", Peek().text, "' is not directly inside a loop");
      return Make(tokens_[at_++].text == "break" ? Op::kBreak : Op::kContinue);
    }
    if (!At(TokenKind::kName)) Unexpected("the name of a tag");
    const bool closes = AtAny({"else", "elif"}) || Peek().text.starts_with("end");
    FailAt(Peek().line, "the tag '", Peek().text, closes ? "' is misplaced" : "' is not supported");
  }

  Node If() {
    Node node = Make(Op::kIf);
    do {
      Add(node, Tuple(/*conditional=*/false));
      Add(node, Body({"elif", "else", "endif"}));
    } while (Take("elif"));
    if (Take("else")) Add(node, Body({"endif"}));
    Expect("endif");
    return node;
  }

  Node For() {
    Node node = Wrap(Op::kFor, Targets());
    Expect("in");
    Add(node, Tuple(/*conditional=*/false));
    Add(node, Take("if") ? Expression() : Node());
    if (At("recursive")) FailAt(Peek().line, "a 'recursive' loop is not supported");
    const bool in_loop = std::exchange(in_loop_, true);
    Add(node, Body({"else", "endfor"}));
    in_loop_ = in_loop;
    Add(node, Take("else") ? Body({"endfor"}) : Node());
    Expect("endfor");
    return node;
  }

  Node Set() {
    Node node = Wrap(Op::kSet, Targets());
    Add(node, Take("=") ? Tuple() : Captured(Node(), "endset"));
    return node;
  }

  // Parses the rest of a chain of filters, then the body whose text is the chain's operand.
  Node Captured(Node chain, std::string_view end) {
    while (Take("|")) chain = Filter(std::move(chain));
    Node capture = Wrap(Op::kCapture, DetachedBody(end));
    const int added = capture.depth;
    Node* operand = &chain;
    for (; !operand->absent(); operand = operand->children.data()) operand->depth += added;
    *operand = std::move(capture);
    return chain;
  }

  Node With() {
    std::vector<Node> sets;
    while (!At(TokenKind::kClose)) {
      if (!sets.empty()) Expect(",");
      sets.push_back(Wrap(Op::kSet, Targets()));
      Expect("=");
      Add(sets.back(), Expression());
    }
    Node node = Wrap(Op::kWith, Body({"endwith"}));
    Expect("endwith");
    for (Node& set : sets) Add(node, std::move(set));
    return node;
  }

  Node CallBlock() {
    std::vector<Node> parameters = Take("(") ? Parameters() : std::vector<Node>();
    Node call = Expression();
    if (call.op != Op::kCall) FailAt(call.line, "the tag 'call' needs a call");
    Node caller = Macro(kCallerName, std::move(parameters), "endcall");
    Add(call, Wrap(Op::kKeyword, std::move(caller), kCallerName));
    return call;
  }

  std::vector<Node> Parameters() {
    std::vector<Node> parameters;
    Separated(")", [&] {
      const int name = Name();
      parameters.push_back(Wrap(Op::kKeyword, Take("=") ? Expression() : Node(), name));
    });
    return parameters;
  }

  Node Macro(int name, std::vector<Node> parameters, std::string_view end) {
    Node macro = Make(Op::kMacro, name);
    const int outer = std::exchange(known_names_used_, 0);
    Add(macro, DetachedBody(end));
    macro.integer = known_names_used_;
    known_names_used_ |= outer;
    for (Node& parameter : parameters) Add(macro, std::move(parameter));
    return macro;
  }

  Node Targets() {
    const Level level(*this);
    Node tuple = Make(Op::kTuple);
    do {
      Node target;
      if (Take("(")) {
        target = Targets();
        Expect(")");
      } else {
        target = Make(Op::kVariable, Name());
        if (Take(".")) target = Wrap(Op::kAttribute, std::move(target), Name());
      }
      if (tuple.children.empty() && !At(",")) return target;
      Add(tuple, std::move(target));
    } while (Take(",") && !AtAny({"in", "=", ")"}));
    return tuple;
  }

  // Parses items separated by commas, with an optional last comma, and then `close`.
  template <typename ParseItem>
  void Separated(std::string_view close, ParseItem parse) {
    while (!At(close)) {
      parse();
      if (!Take(",")) break;
    }
    Expect(close);
  }

  // One expression, or several with commas but no parentheses.
  Node Tuple(bool conditional = true) {
    Node first = conditional ? Expression() : Or();
    if (!At(",")) return first;
    Node tuple = Wrap(Op::kTuple, std::move(first));
    while (Take(",") && !At(TokenKind::kClose) && !At(")")) {
      Add(tuple, conditional ? Expression() : Or());
    }
    return tuple;
  }

  Node Expression() {
    const Level level(*this);
    Node node = Or();
    while (Take("if")) {
      Node choice = Wrap(Op::kConditional, Or());
      Add(choice, std::move(node));
      Add(choice, Take("else") ? Expression() : Node());
      node = std::move(choice);
    }
    return node;
  }

  // Operators of one precedence, grouped to the left.
  Node Chain(Op op, Words operators, Node (Parser::*operand)()) {
    Node node = (this->*operand)();
    while (AtAny(operators)) {
      node = Wrap(op, std::move(node), TakeText());
      Add(node, (this->*operand)());
    }
    return node;
  }

  Node Or() { return Chain(Op::kOr, {"or"}, &Parser::And); }
  Node And() { return Chain(Op::kAnd, {"and"}, &Parser::Not); }

  Node Not() {
    if (!Take("not")) return Compare();
    const Level level(*this);
    return Wrap(Op::kNot, Not());
  }

  Node Compare() {
    const auto at_operator = [this] {
      return AtAny({"==", "!=", "<", "<=", ">", ">=", "in"}) || (At("not") && At("in", 1));
    };
    Node first = Sum();
    if (!at_operator()) return first;
    Node node = Wrap(Op::kCompare, std::move(first));
    while (at_operator()) {
      const int name = Take("not") && Take("in") ? Intern("not in") : TakeText();
      Add(node, Wrap(Op::kKeyword, Sum(), name));
    }
    return node;
  }

  Node Sum() { return Chain(Op::kArithmetic, {"+", "-"}, &Parser::Concat); }

  Node Concat() {
    Node first = Product();
    if (!At("~")) return first;
    Node node = Wrap(Op::kConcat, std::move(first));
    while (Take("~")) Add(node, Product());
    return node;
  }

  Node Product() { return Chain(Op::kArithmetic, {"*", "/", "//", "%"}, &Parser::Power); }
  Node Power() { return Chain(Op::kArithmetic, {"**"}, &Parser::Filtered); }

  Node Filtered() {
    Node node = Signed();
    while (AtAny({"|", "is", "("})) {
      if (Take("|")) {
        node = Filter(std::move(node));
      } else if (Take("is")) {
        node = Test(std::move(node));
      } else {
        node = Postfix(std::move(node));
      }
    }
    return node;
  }

  Node Signed() {
    if (!AtAny({"+", "-"})) return Postfix(Primary());
    const Level level(*this);
    const int sign = TakeText();
    return Wrap(Op::kSign, Signed(), sign);
  }

  Node Filter(Node operand) {
    Node node = Wrap(Op::kFilter, std::move(operand), Name());
    if (Take("(")) CallArguments(node);
    return node;
  }

  Node Test(Node operand) {
    const bool negated = Take("not");
    Node node = Wrap(Op::kTest, std::move(operand), Name());
    if (Take("(")) {
      CallArguments(node);
    } else if (AtAny({"[", "{"}) || At(TokenKind::kString) || At(TokenKind::kInt) ||
               At(TokenKind::kFloat) || (At(TokenKind::kName) && !AtAny({"else", "or", "and"}))) {
      Add(node, Postfix(Primary()));
    }
    return negated ? Wrap(Op::kNot, std::move(node)) : std::move(node);
  }

  void CallArguments(Node& call) {
    Separated(")", [&] {
      if (AtAny({"*", "**"})) {
        const Op op = tokens_[at_++].text == "*" ? Op::kSpread : Op::kSpreadNamed;
        Add(call, Wrap(op, Expression()));
      } else if (At(TokenKind::kName) && At("=", 1)) {
        const int name = Name();
        ++at_;
        Add(call, Wrap(Op::kKeyword, Expression(), name));
      } else {
        Add(call, Expression());
      }
    });
  }

  Node Postfix(Node node) {
    while (true) {
      if (Take("(")) {
        node = Wrap(Op::kCall, std::move(node));
        CallArguments(node);
      } else if (Take("[")) {
        node = Subscript(std::move(node));
      } else if (!Take(".")) {
        return node;
      } else if (At(TokenKind::kInt)) {
        node = Wrap(Op::kItem, std::move(node));
        Add(node, Number());
      } else {
        node = Wrap(Op::kAttribute, std::move(node), Name());
      }
    }
  }

  Node Subscript(Node object) {
    Node node = Wrap(Op::kItem, std::move(object));
    Add(node, At(":") ? Node() : Expression());
    if (Take(":")) {
      node.op = Op::kSlice;
      Add(node, AtAny({":", "]"}) ? Node() : Expression());
      Add(node, Take(":") && !At("]") ? Expression() : Node());
    }
    Expect("]");
    return node;
  }

  Node Number() {
    const Token& token = tokens_[at_++];
    Node node = Make(token.kind == TokenKind::kInt ? Op::kInt : Op::kFloat);
    const std::string_view text = token.text;
    const int base = text.starts_with("0x")   ? 16
                     : text.starts_with("0o") ? 8
                     : text.starts_with("0b") ? 2
                                              : 10;
    const auto [end, error] =
        node.op == Op::kFloat
            ? std::from_chars(text.begin(), text.end(), node.number)
            : std::from_chars(text.begin() + (base == 10 ? 0 : 2), text.end(), node.integer, base);
    if (error != std::errc() || end != text.end()) {
      FailAt(token.line, "the number ", text, " is malformed or does not fit in 64 bits");
    }
    return node;
  }

  Node Primary() {
    if (At(TokenKind::kInt) || At(TokenKind::kFloat)) return Number();
    if (At(TokenKind::kString)) {
      std::string text;
      while (At(TokenKind::kString)) text += tokens_[at_++].text;
      return Make(Op::kString, Intern(text));
    }
    if (Take("none") || Take("None")) return Make(Op::kNone);
    if (const bool truth = Take("true") || Take("True"); truth || Take("false") || Take("False")) {
      Node node = Make(Op::kBool);
      node.integer = truth;
      return node;
    }
    if (At(TokenKind::kName)) {
      const int name = Name();
      if (name <= kKwargsName) known_names_used_ |= 1 << name;
      return Make(Op::kVariable, name);
    }
    Node node;
    if (Take("(")) {
      node = At(")") ? Make(Op::kTuple) : Tuple();
      Expect(")");
    } else if (Take("[")) {
      node = Make(Op::kList);
      Separated("]", [&] { Add(node, Expression()); });
    } else if (Take("{")) {
      node = Make(Op::kDict);
      Separated("}", [&] {
        Add(node, Expression());
        Expect(":");
        Add(node, Expression());
      });
    } else {
      Unexpected("an expression");
    }
    return node;
  }

  std::vector<Token> tokens_;
  size_t at_ = 0;
  int depth_ = 0;
  bool in_loop_ = false;
  int known_names_used_ = 0;  // Bit N: the current macro's body uses the KnownName N.
  std::vector<std::string> strings_;
  std::map<std::string, int> names_;
};

}  // namespace

Program Parse(std::string_view source) { return Parser(Lex(source)).Run(); }

}  // namespace tandem::jinja
