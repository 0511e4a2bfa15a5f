#include <algorithm>
#include <charconv>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "router/text/template/syntax.h"
#include "router/text/template/text.h"

namespace tandem::jinja {
namespace {

std::string_view WithoutTrailingSpace(std::string_view text) {
  size_t at = text.size();
  while (at > 0 && IsSpace(PreviousChar(text, at))) text = text.substr(0, at);
  return text;
}

// Follows Jinja with trim_blocks and lstrip_blocks on.
class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source) {}

  std::vector<Token> Run() && {
    while (at_ < source_.size()) {
      size_t open = source_.find('{', at_);
      while (open != kNowhere && !IsOneOf(open + 1, "{%#")) open = source_.find('{', open + 1);
      TextUpTo(std::min(open, source_.size()));
      if (open == kNowhere) break;
      if (source_[open + 1] == '#') {
        Comment();
      } else if (TakeBareTag("raw")) {
        Raw();
      } else {
        Tag();
      }
    }
    Emit(TokenKind::kEnd, "the end of the template");
    return std::move(tokens_);
  }

 private:
  bool IsOneOf(size_t at, std::string_view choices) const {
    return at < source_.size() && choices.find(source_[at]) != kNowhere;
  }
  bool IsDigitAt(size_t at) const { return IsOneOf(at, "0123456789"); }

  bool Take(std::string_view text) {
    if (!source_.substr(at_).starts_with(text)) return false;
    at_ += text.size();
    return true;
  }

  void SkipSpace() {
    for (size_t next = at_; next < source_.size() && IsSpace(NextChar(source_, next));) at_ = next;
  }

  int Line() {
    for (; counted_ < at_; ++counted_) line_ += source_[counted_] == '\n';
    return line_;
  }

  void Emit(TokenKind kind, std::string_view text) {
    tokens_.push_back({kind, std::string(text), Line()});
  }

  // Emits the text before the tag that opens at `open`, less the white space that the tag removes.
  void TextUpTo(size_t open) {
    std::string_view text = source_.substr(at_, open - at_);
    if (IsOneOf(open + 2, "-")) {
      text = WithoutTrailingSpace(text);
    } else if (IsOneOf(open + 1, "%#") && !IsOneOf(open + 2, "+")) {
      const size_t line_start = text.rfind('\n') + 1;
      const bool starts_line = line_start > 0 || at_ == 0 || source_[at_ - 1] == '\n';
      if (starts_line && WithoutTrailingSpace(text.substr(line_start)).empty()) {
        text = text.substr(0, line_start);
      }
    }
    if (!text.empty()) Emit(TokenKind::kText, text);
    at_ = open;
  }

  void SkipOpening() { at_ += IsOneOf(at_ + 2, "+-") ? 3 : 2; }

  // Takes the two bytes of `close` with any sign before them, and the white space that they remove.
  bool TakeClosing(std::string_view close, bool trims_newline) {
    const char sign = IsOneOf(at_, close == "}}" ? "-" : "+-") ? source_[at_] : '\0';
    if (!source_.substr(at_ + (sign != 0)).starts_with(close)) return false;
    at_ += close.size() + (sign != 0);
    if (sign == '-') SkipSpace();
    if (sign == 0 && trims_newline) Take("\n");
    return true;
  }

  // Takes a tag that holds only `word`, if one is next.
  bool TakeBareTag(std::string_view word) {
    const size_t start = at_;
    if (source_[at_ + 1] != '%') return false;
    SkipOpening();
    SkipSpace();
    if (Take(word)) {
      SkipSpace();
      if (TakeClosing("%}", /*trims_newline=*/word != "raw")) return true;
    }
    at_ = start;
    return false;
  }

  void Comment() {
    const int line = Line();
    SkipOpening();
    while (!TakeClosing("#}", /*trims_newline=*/true)) {
      if (at_++ == source_.size()) FailAt(line, "a comment is never closed");
    }
  }

  void Raw() {
    const size_t start = at_;
    for (size_t open = start; (open = source_.find("{%", open)) != kNowhere; ++open) {
      at_ = open;
      if (!TakeBareTag("endraw")) continue;
      const size_t end = std::exchange(at_, start);
      TextUpTo(open);
      at_ = end;
      return;
    }
    at_ = start;
    FailAt(Line(), "'raw' is never closed by 'endraw'");
  }

  void Tag() {
    const bool prints = source_[at_ + 1] == '{';
    const std::string_view close = prints ? "}}" : "%}";
    const int line = Line();
    Emit(prints ? TokenKind::kPrint : TokenKind::kTag, source_.substr(at_, 2));
    SkipOpening();
    for (int open_braces = 0;;) {
      SkipSpace();
      if (at_ == source_.size()) FailAt(line, "a tag is never closed by '", close, "'");
      Line();
      if (open_braces <= 0 && TakeClosing(close, /*trims_newline=*/!prints)) break;
      open_braces += (source_[at_] == '{') - (source_[at_] == '}');
      if (IsOneOf(at_, "'\"")) {
        String();
      } else if (IsDigitAt(at_)) {
        Number();
      } else {
        NameOrSymbol();
      }
    }
    tokens_.push_back({TokenKind::kClose, std::string(close), line_});
  }

  void NameOrSymbol() {
    const size_t start = at_;
    for (size_t next = at_; next < source_.size(); at_ = next) {
      const char32_t c = NextChar(source_, next);
      if (c != '_' && !IsAlpha(c) && !IsDigit(c)) break;
    }
    if (at_ > start) return Emit(TokenKind::kName, source_.substr(start, at_ - start));
    for (const std::string_view symbol : {"//", "**", "==", "!=", "<=", ">="}) {
      if (Take(symbol)) return Emit(TokenKind::kSymbol, symbol);
    }
    NextChar(source_, at_);
    const std::string_view symbol = source_.substr(start, at_ - start);
    if (!IsOneOf(start, "+-*/%~[](){}<>=.:|,")) FailAt(Line(), "unexpected '", symbol, "'");
    Emit(TokenKind::kSymbol, symbol);
  }

  void Number() {
    const size_t start = at_;
    const auto skip = [this](std::string_view digits) {
      while (IsOneOf(at_, digits) || (IsOneOf(at_, "_") && IsOneOf(at_ + 1, digits))) ++at_;
    };
    TokenKind kind = TokenKind::kInt;
    if (source_[at_] == '0' && IsOneOf(at_ + 1, "xXoObB")) {
      at_ += 2;
      skip("0123456789abcdefABCDEF");
    } else {
      skip("0123456789");
      // After a dot, as in `rows.0.1`, digits are an index.
      const bool may_be_float = source_[start - 1] != '.';
      if (may_be_float && IsOneOf(at_, ".") && IsDigitAt(at_ + 1)) {
        kind = TokenKind::kFloat;
        ++at_;
        skip("0123456789");
      }
      const size_t exponent = at_ + (IsOneOf(at_ + 1, "+-") ? 2 : 1);
      if (may_be_float && IsOneOf(at_, "eE") && IsDigitAt(exponent)) {
        kind = TokenKind::kFloat;
        at_ = exponent;
        skip("0123456789");
      }
    }
    std::string text = absl::AsciiStrToLower(source_.substr(start, at_ - start));
    std::erase(text, '_');
    Emit(kind, text);
  }

  void String() {
    const int line = Line();
    const char quote = source_[at_++];
    std::string text;
    while (true) {
      if (at_ + 1 >= source_.size()) FailAt(line, "a string is never closed");
      const char c = source_[at_++];
      if (c == quote) break;
      if (c == '\\') {
        Escape(text);
      } else {
        text += c;
      }
    }
    tokens_.push_back({TokenKind::kString, std::move(text), line});
  }

  void Escape(std::string& out) {
    const char letter = source_[at_];
    if (const size_t i = std::string_view("\\'\"abfnrtv").find(letter); i != kNowhere) {
      out += "\\'\"\a\b\f\n\r\t\v"[i];
      ++at_;
    } else if (IsOneOf(at_, "01234567")) {
      char32_t c = 0;
      for (int n = 0; n < 3 && IsOneOf(at_, "01234567"); ++n) c = c * 8 + (source_[at_++] - '0');
      AppendChar(c, out);
    } else if (IsOneOf(at_, "xuUN")) {
      const size_t width = letter == 'x' ? 2 : letter == 'u' ? 4 : 8;
      const std::string_view digits = source_.substr(at_ + 1, width);
      uint32_t c = 0;
      const char* end = std::from_chars(digits.begin(), digits.end(), c, 16).ptr;
      if (letter == 'N' || end - digits.begin() != width || c > 0x10FFFF || c >> 11 == 0x1B) {
        FailAt(Line(), "a \\", source_.substr(at_, 1), " escape is malformed or not supported");
      }
      AppendChar(c, out);
      at_ += 1 + width;
    } else if (!Take("\n")) {
      out += '\\';
    }
  }

  std::string_view source_;
  size_t at_ = 0;
  size_t counted_ = 0;  // line_ is the line of this position.
  int line_ = 1;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> Lex(std::string_view source) {
  if (source.size() > kMaxSourceBytes) {
    FailAt(0, "it has ", source.size(), " bytes; the limit is ", kMaxSourceBytes);
  }
  if (!IsUtf8(source)) FailAt(0, "it is not valid UTF-8");
  std::string text = absl::StrReplaceAll(source, {{"\r\n", "\n"}, {"\r", "\n"}});
  if (text.ends_with('\n')) text.pop_back();
  return Lexer(text).Run();
}

}  // namespace tandem::jinja
