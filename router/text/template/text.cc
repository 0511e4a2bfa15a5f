#include "router/text/template/text.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstring>

namespace tandem::jinja {
namespace {

bool IsContinuation(char byte) { return (byte & 0xC0) == 0x80; }

utf8proc_category_t Category(char32_t c) { return utf8proc_category(static_cast<int32_t>(c)); }

bool IsCased(char32_t c) { return IsLower(c) || IsUpper(c) || Category(c) == UTF8PROC_CATEGORY_LT; }

bool IsLineBreak(char32_t c) {
  return (c >= 0x0A && c <= 0x0D) || (c >= 0x1C && c <= 0x1E) || c == 0x85 || c == 0x2028 ||
         c == 0x2029;
}

// Moves `at` away from the side `from` of `bytes` while `skip` holds.
template <typename Predicate>
size_t Skip(std::string_view bytes, size_t at, Side from, Predicate skip) {
  while (at != (from == Side::kLeft ? bytes.size() : 0)) {
    size_t next = at;
    if (!skip(from == Side::kLeft ? NextChar(bytes, next) : PreviousChar(bytes, next))) break;
    at = next;
  }
  return at;
}

Vector<Text> SplitAtSpaces(const Text& text, int64_t limit, Side from) {
  SpendOnScan(text.size());
  Vector<Text> parts;
  const size_t last = from == Side::kLeft ? text.size() : 0;
  size_t at = text.size() - last;
  while ((at = Skip(text.view(), at, from, IsSpace)) != last) {
    const size_t end =
        limit-- == 0 ? last : Skip(text.view(), at, from, [](char32_t c) { return !IsSpace(c); });
    parts.push_back(text.Sub(std::min(at, end), std::max(at, end)));
    at = end;
  }
  return parts;
}

// A small letter that folds to several, such as a ligature, has several capitals.
void AppendCapital(char32_t c, bool title, std::string& out) {
  std::array<int32_t, 4> folded = {static_cast<int32_t>(c)};
  ptrdiff_t count = 1;
  if (c >= 0x80 && IsLower(c)) {
    count = utf8proc_decompose_char(folded[0], folded.data(), folded.size(), UTF8PROC_CASEFOLD,
                                    nullptr);
  }
  if (count < 2 || count > std::ssize(folded)) {
    folded[0] = static_cast<int32_t>(c);
    count = 1;
  }
  AppendChar(title ? utf8proc_totitle(folded[0]) : utf8proc_toupper(folded[0]), out);
  for (ptrdiff_t i = 1; i < count; ++i) {
    AppendChar(title ? folded[i] : utf8proc_toupper(folded[i]), out);
  }
}

void AppendSmall(std::string_view bytes, size_t at, bool after_letter, std::string& out) {
  const char32_t c = NextChar(bytes, at);
  if (c == U'İ') {
    out += "i\u0307";
  } else if (c == U'Σ' && after_letter && (at == bytes.size() || !IsCased(NextChar(bytes, at)))) {
    out += "ς";
  } else {
    AppendChar(utf8proc_tolower(static_cast<int32_t>(c)), out);
  }
}

}  // namespace

bool IsUtf8(std::string_view bytes) {
  const auto* data = reinterpret_cast<const uint8_t*>(bytes.data());
  for (size_t at = 0; at < bytes.size();) {
    int32_t c = 0;
    const ptrdiff_t length =
        data[at] < 0x80 ? 1 : utf8proc_iterate(data + at, std::ssize(bytes) - at, &c);
    if (length <= 0) return false;
    at += length;
  }
  return true;
}

char32_t NextChar(std::string_view bytes, size_t& at) {
  const auto lead = static_cast<uint8_t>(bytes[at++]);
  if (lead < 0x80) return lead;
  char32_t c = lead & (lead >= 0xF0 ? 0x07 : lead >= 0xE0 ? 0x0F : 0x1F);
  while (at < bytes.size() && IsContinuation(bytes[at])) c = c << 6 | (bytes[at++] & 0x3F);
  return c;
}

char32_t PreviousChar(std::string_view bytes, size_t& at) {
  do {
    --at;
  } while (at > 0 && IsContinuation(bytes[at]));
  size_t start = at;
  return NextChar(bytes, start);
}

size_t CountChars(std::string_view bytes) {
  SpendOnScan(bytes.size());
  return bytes.size() - std::ranges::count_if(bytes, IsContinuation);
}

void AppendChar(char32_t c, std::string& out) {
  std::array<uint8_t, 4> bytes{};
  const ptrdiff_t length = utf8proc_encode_char(static_cast<int32_t>(c), bytes.data());
  out.append(bytes.begin(), bytes.begin() + length);
}

bool IsSpace(char32_t c) {
  if (c < 0x80) return (c >= 0x09 && c <= 0x0D) || (c >= 0x1C && c <= 0x20);
  return IsLineBreak(c) || Category(c) == UTF8PROC_CATEGORY_ZS;
}

bool IsAlpha(char32_t c) {
  return Category(c) >= UTF8PROC_CATEGORY_LU && Category(c) <= UTF8PROC_CATEGORY_LO;
}

bool IsDigit(char32_t c) { return Category(c) == UTF8PROC_CATEGORY_ND; }
bool IsLower(char32_t c) { return Category(c) == UTF8PROC_CATEGORY_LL; }
bool IsUpper(char32_t c) { return Category(c) == UTF8PROC_CATEGORY_LU; }

bool IsPrintable(char32_t c) {
  if (c < 0x80) return c >= 0x20 && c < 0x7F;
  return Category(c) != UTF8PROC_CATEGORY_CN && Category(c) < UTF8PROC_CATEGORY_ZS;
}

void Text::Append(std::string_view bytes, bool marked) {
  if (bytes.size() > kMaxTextBytes - size()) {
    Fail("a string or the output grows past ", kMaxTextBytes >> 20, " MiB");
  }
  Spend(1);
  bytes_.append(bytes);
  if (marked && !bytes.empty()) Mark(size() - bytes.size(), size());
}

void Text::Append(const Text& other, size_t begin, size_t end) {
  if (begin == end) return;
  const size_t base = size();
  Append(other.view().substr(begin, end - begin));
  for (auto span = other.FirstSpanEndingAfter(begin);
       span != other.spans_.end() && span->begin < end; ++span) {
    Mark(base + std::max(span->begin, begin) - begin, base + std::min(span->end, end) - begin);
  }
}

void Text::AppendRepeated(const Text& other, size_t times) {
  if (other.size() == 0 || times == 0) return;
  if (times > 1) {
    Text twice = other;
    twice.Append(other);
    AppendRepeated(twice, times / 2);
  }
  if (times % 2 == 1) Append(other);
}

Text Text::Sub(size_t begin, size_t end) const {
  Text part;
  part.Append(*this, begin, end);
  return part;
}

MarkedText Text::Export() const { return {std::string(view()), {spans_.begin(), spans_.end()}}; }

bool Text::IsMarked(size_t at) const {
  const auto span = FirstSpanEndingAfter(at);
  return span != spans_.end() && span->begin <= at;
}

Vector<TextSpan>::const_iterator Text::FirstSpanEndingAfter(size_t at) const {
  return std::ranges::upper_bound(spans_, at, {}, &TextSpan::end);
}

void Text::Mark(size_t begin, size_t end) {
  if (!spans_.empty() && spans_.back().end == begin) {
    spans_.back().end = end;
  } else {
    spans_.push_back({begin, end});
  }
}

size_t Find(std::string_view bytes, std::string_view needle, size_t from) {
  if (needle.size() > bytes.size() - from) return kNowhere;
  if (needle.empty()) return from;
  // Unlike string_view::find, memmem is linear for every needle.
  const auto* hit = static_cast<const char*>(
      memmem(bytes.data() + from, bytes.size() - from, needle.data(), needle.size()));
  const size_t at = hit == nullptr ? bytes.size() : hit - bytes.data();
  Spend(1 + (at - from + needle.size()) / 32);
  return hit == nullptr ? kNowhere : at;
}

size_t FindLast(std::string_view bytes, std::string_view needle) {
  if (needle.empty()) return bytes.size();
  for (size_t end = bytes.size(); end >= needle.size(); --end) {
    if (end % 16 == 0) Spend(1);
    if (bytes[end - 1] != needle.back()) continue;
    Spend(1 + needle.size() / 128);
    if (bytes.substr(0, end).ends_with(needle)) return end - needle.size();
  }
  return kNowhere;
}

Text Strip(const Text& text, Side side, const Text* chars) {
  const auto strips = [chars](char32_t c) {
    Spend(1);
    if (chars == nullptr) return IsSpace(c);
    std::string bytes;
    AppendChar(c, bytes);
    return Find(chars->view(), bytes) != kNowhere;
  };
  const size_t end =
      side == Side::kLeft ? text.size() : Skip(text.view(), text.size(), Side::kRight, strips);
  const size_t begin =
      side == Side::kRight ? 0 : Skip(text.view().substr(0, end), 0, Side::kLeft, strips);
  return text.Sub(begin, end);
}

Vector<Text> Split(const Text& text, const Text* separator, int64_t limit, Side from) {
  Vector<Text> parts;
  if (separator == nullptr) {
    parts = SplitAtSpaces(text, limit, from);
  } else {
    if (separator->size() == 0) Fail("cannot split at an empty separator");
    size_t begin = 0;
    size_t end = text.size();
    while (limit-- != 0) {
      const size_t at = from == Side::kLeft
                            ? Find(text.view(), separator->view(), begin)
                            : FindLast(text.view().substr(0, end), separator->view());
      if (at == kNowhere) break;
      if (from == Side::kLeft) {
        parts.push_back(text.Sub(begin, at));
        begin = at + separator->size();
      } else {
        parts.push_back(text.Sub(at + separator->size(), end));
        end = at;
      }
    }
    parts.push_back(text.Sub(begin, end));
  }
  if (from == Side::kRight) std::ranges::reverse(parts);
  return parts;
}

Vector<Text> SplitLines(const Text& text, bool keep_ends) {
  SpendOnScan(text.size());
  const std::string_view bytes = text.view();
  Vector<Text> lines;
  for (size_t begin = 0; begin < bytes.size();) {
    const size_t end = Skip(bytes, begin, Side::kLeft, [](char32_t c) { return !IsLineBreak(c); });
    size_t next = end;
    if (bytes.substr(end).starts_with("\r\n")) ++next;
    if (next < bytes.size()) NextChar(bytes, next);
    lines.push_back(text.Sub(begin, keep_ends ? next : end));
    begin = next;
  }
  return lines;
}

Text Replace(const Text& text, const Text& old_text, const Text& new_text, int64_t limit) {
  Text out;
  size_t copied = 0;
  for (size_t from = 0; limit-- != 0;) {
    const size_t at = Find(text.view(), old_text.view(), from);
    if (at == kNowhere) break;
    out.Append(text, copied, at);
    out.Append(new_text);
    from = copied = at + old_text.size();
    if (from == text.size()) break;
    if (old_text.size() == 0) NextChar(text.view(), from);
  }
  out.Append(text, copied, text.size());
  return out;
}

Text Pad(const Text& text, size_t left, size_t right, const Text& fill) {
  Text out;
  out.AppendRepeated(fill, left);
  out.Append(text);
  out.AppendRepeated(fill, right);
  return out;
}

Text Center(const Text& text, int64_t width, const Text& fill) {
  const auto length = static_cast<int64_t>(CountChars(text.view()));
  const int64_t margin = std::max(width, length) - length;
  const int64_t left = margin / 2 + (margin & width & 1);
  return Pad(text, left, margin - left, fill);
}

Text EscapeHtml(const Text& text) {
  Text out;
  out.AppendRewritten(text, [](char32_t c, size_t, std::string& entity) {
    if (c == '&') entity = "&amp;";
    if (c == '<') entity = "&lt;";
    if (c == '>') entity = "&gt;";
    if (c == '"') entity = "&#34;";
    if (c == '\'') entity = "&#39;";
  });
  return out;
}

Text ChangeCase(const Text& text, Case to) {
  Spend(text.size() / 2);
  Text out;
  char32_t previous = ' ';
  out.AppendRewritten(text, [&](char32_t c, size_t at, std::string& changed) {
    if (to == Case::kUpper ||
        (to == Case::kTitleWords &&
         (IsSpace(previous) || std::u32string_view(U"-({[<").find(previous) != kNowhere))) {
      AppendCapital(c, /*title=*/false, changed);
    } else if ((to == Case::kCapitalize && at == 0) || (to == Case::kTitle && !IsCased(previous))) {
      AppendCapital(c, /*title=*/true, changed);
    } else {
      AppendSmall(text.view(), at, IsCased(previous), changed);
    }
    if (text.view().substr(at).starts_with(changed)) changed.clear();
    previous = c;
  });
  return out;
}

}  // namespace tandem::jinja
