#pragma once

#include <string>
#include <string_view>

#include "router/text/marked_text.h"
#include "router/text/template/budget.h"

namespace tandem::jinja {

inline constexpr size_t kNowhere = std::string_view::npos;

bool IsUtf8(std::string_view bytes);

// These take valid UTF-8. NextChar moves `at` past the character it returns, and PreviousChar
// moves it to the start of the character that ends there.
char32_t NextChar(std::string_view bytes, size_t& at);
char32_t PreviousChar(std::string_view bytes, size_t& at);
size_t CountChars(std::string_view bytes);
void AppendChar(char32_t c, std::string& out);

// Python's classes of characters.
bool IsSpace(char32_t c);
bool IsAlpha(char32_t c);
bool IsDigit(char32_t c);
bool IsLower(char32_t c);
bool IsUpper(char32_t c);
bool IsPrintable(char32_t c);

// Valid UTF-8 whose bytes are each marked, if they came from the request, or not.
// Positions are in bytes.
class Text {
 public:
  Text() = default;
  explicit Text(std::string_view bytes, bool marked = false) { Append(bytes, marked); }

  std::string_view view() const { return bytes_; }
  size_t size() const { return bytes_.size(); }
  bool has_marks() const { return !spans_.empty(); }

  void Append(std::string_view bytes, bool marked = false);
  void Append(const Text& other) { Append(other, 0, other.size()); }
  void Append(const Text& other, size_t begin, size_t end);
  void AppendRepeated(const Text& other, size_t times);

  // Appends `other`. Where `rewrite(character, position, replacement)` fills the replacement, that
  // takes the character's place and its mark.
  template <typename Rewrite>
  void AppendRewritten(const Text& other, Rewrite rewrite) {
    SpendOnScan(other.size());
    std::string replacement;
    size_t copied = 0;
    for (size_t next = 0; next < other.size();) {
      const size_t at = next;
      rewrite(NextChar(other.view(), next), at, replacement);
      if (replacement.empty()) continue;
      Append(other, copied, at);
      Append(replacement, other.IsMarked(at));
      replacement.clear();
      copied = next;
    }
    Append(other, copied, other.size());
  }

  Text Sub(size_t begin, size_t end) const;
  MarkedText Export() const;

 private:
  bool IsMarked(size_t at) const;
  Vector<TextSpan>::const_iterator FirstSpanEndingAfter(size_t at) const;
  void Mark(size_t begin, size_t end);

  std::basic_string<char, std::char_traits<char>, BudgetAllocator<char>> bytes_;
  Vector<TextSpan> spans_;  // Ascending, and neither empty nor touching.
};

// The first or last position of `needle`, or kNowhere.
size_t Find(std::string_view bytes, std::string_view needle, size_t from = 0);
size_t FindLast(std::string_view bytes, std::string_view needle);

// Python's string operations. A null `chars` or `separator` means white space, and a negative
// `limit` means none.
enum class Side { kLeft, kRight, kBoth };
Text Strip(const Text& text, Side side, const Text* chars = nullptr);
Vector<Text> Split(const Text& text, const Text* separator, int64_t limit, Side from);
Vector<Text> SplitLines(const Text& text, bool keep_ends);
Text Replace(const Text& text, const Text& old_text, const Text& new_text, int64_t limit);
Text Pad(const Text& text, size_t left, size_t right, const Text& fill);
Text Center(const Text& text, int64_t width, const Text& fill);
Text EscapeHtml(const Text& text);

// kTitle is str.title; kTitleWords is Jinja's filter, whose words break at fewer characters.
enum class Case { kLower, kUpper, kCapitalize, kTitle, kTitleWords };
Text ChangeCase(const Text& text, Case to);

}  // namespace tandem::jinja
