#include "router/text/template/format.h"

#include <algorithm>
#include <cmath>

#include "router/text/template/number_text.h"

namespace tandem::jinja {
namespace {

void AppendHexEscape(char letter, char32_t c, size_t width, std::string& out) {
  const std::string digits = Digits(c, 16);
  out.append({'\\', letter}).append(width - digits.size(), '0').append(digits);
}

// The escapes that Python and JSON share.
bool AppendShortEscape(char32_t c, char quote, std::string& out) {
  if (c == '\\' || c == static_cast<char32_t>(quote)) out = {'\\', static_cast<char>(c)};
  if (c == '\n') out = "\\n";
  if (c == '\r') out = "\\r";
  if (c == '\t') out = "\\t";
  return !out.empty();
}

void AppendStringRepr(const Text& text, Text& out) {
  const std::string_view quote =
      Find(text.view(), "'") != kNowhere && Find(text.view(), "\"") == kNowhere ? "\"" : "'";
  out.Append(quote);
  out.AppendRewritten(text, [quote](char32_t c, size_t, std::string& escape) {
    if (AppendShortEscape(c, quote[0], escape) || IsPrintable(c)) return;
    if (c <= 0xFF) return AppendHexEscape('x', c, 2, escape);
    AppendHexEscape(c <= 0xFFFF ? 'u' : 'U', c, c <= 0xFFFF ? 4 : 8, escape);
  });
  out.Append(quote);
}

void AppendRepr(const Value& value, Text& out);

void AppendDictRepr(const Dict& dict, Text& out) {
  out.Append("{");
  for (const auto& entry : dict.entries()) {
    if (&entry != dict.entries().data()) out.Append(", ");
    AppendRepr(entry.first, out);
    out.Append(": ");
    AppendRepr(entry.second, out);
  }
  out.Append("}");
}

void AppendRepr(const Value& value, Text& out) {
  const RecursionGuard guard;
  switch (value.type()) {
    case Type::kUndefined:
      return out.Append("Undefined");
    case Type::kNone:
      return out.Append("None");
    case Type::kBool:
      return out.Append(value.Truth() ? "True" : "False");
    case Type::kInt:
      return out.Append(Digits(value.integer()));
    case Type::kFloat:
      return out.Append(FloatRepr(value.number()));
    case Type::kString:
      if (value.is_markup()) out.Append("Markup(");
      AppendStringRepr(value.text(), out);
      return out.Append(value.is_markup() ? ")" : "");
    case Type::kList:
    case Type::kTuple:
      out.Append(value.is(Type::kList) ? "[" : "(");
      for (const Value& item : value.items()) {
        if (&item != value.items().data()) out.Append(", ");
        AppendRepr(item, out);
      }
      return out.Append(value.is(Type::kList) ? "]" : value.Length() == 1 ? ",)" : ")");
    case Type::kDict:
      return AppendDictRepr(value.dict(), out);
    case Type::kNamespace:
      out.Append("<Namespace ");
      AppendDictRepr(value.attributes(), out);
      return out.Append(">");
    default:
      Fail("printing ", value.TypeName(), " is not supported");
  }
}

class JsonWriter {
 public:
  JsonWriter(const JsonStyle& style, Text& out) : style_(style), out_(out) {}

  void Write(const Value& value, int depth) {
    if (value.is(Type::kString)) {
      WriteString(value.text());
    } else if (value.is(Type::kList) || value.is(Type::kTuple)) {
      WriteAll("[", value.items(), "]", depth, [&](const Value& item) { Write(item, depth + 1); });
    } else if (value.is(Type::kDict)) {
      WriteDict(value.dict(), depth);
    } else {
      out_.Append(Scalar(value));
    }
  }

 private:
  static std::string Scalar(const Value& value) {
    if (value.is(Type::kNone)) return "null";
    if (value.is(Type::kBool)) return value.Truth() ? "true" : "false";
    if (value.is(Type::kInt)) return Digits(value.integer());
    if (!value.is(Type::kFloat)) value.FailAsNot("something that JSON can hold");
    if (std::isnan(value.number())) return "NaN";
    if (std::isinf(value.number())) return value.number() < 0 ? "-Infinity" : "Infinity";
    return FloatRepr(value.number());
  }

  void WriteString(const Text& text) {
    out_.Append("\"");
    out_.AppendRewritten(text, [this](char32_t c, size_t, std::string& escape) {
      if (AppendShortEscape(c, '"', escape)) return;
      if (c == '\b' || c == '\f') {
        escape = c == '\b' ? "\\b" : "\\f";
      } else if (style_.ensure_ascii && c > 0xFFFF) {
        AppendHexEscape('u', 0xD800 + ((c - 0x10000) >> 10), 4, escape);
        AppendHexEscape('u', 0xDC00 + (c & 0x3FF), 4, escape);
      } else if (c < 0x20 || (style_.ensure_ascii && c > 0x7E)) {
        AppendHexEscape('u', c, 4, escape);
      }
    });
    out_.Append("\"");
  }

  void WriteDict(const Dict& dict, int depth) {
    Vector<Dict::Entry> entries = dict.entries();
    if (style_.sort_keys) {
      // A heap stays in bounds even when NaN makes the order inconsistent.
      std::ranges::make_heap(entries, Less, &Dict::Entry::first);
      std::ranges::sort_heap(entries, Less, &Dict::Entry::first);
    }
    WriteAll("{", entries, "}", depth, [&](const Dict::Entry& entry) {
      const auto& [key, value] = entry;
      WriteString(key.is(Type::kString) ? key.text() : Text(Scalar(key)));
      out_.Append(style_.key_separator);
      Write(value, depth + 1);
    });
  }

  template <typename Item, typename WriteItem>
  void WriteAll(std::string_view open, const Vector<Item>& items, std::string_view close, int depth,
                WriteItem write) {
    out_.Append(open);
    for (const Item& item : items) {
      if (&item != items.data()) out_.Append(style_.item_separator);
      BreakLine(depth + 1);
      write(item);
    }
    if (!items.empty()) BreakLine(depth);
    out_.Append(close);
  }

  void BreakLine(int depth) {
    if (!style_.indent) return;
    out_.Append("\n");
    out_.AppendRepeated(*style_.indent, depth);
  }

  const JsonStyle& style_;
  Text& out_;
};

}  // namespace

void AppendStr(const Value& value, Text& out) {
  if (value.is(Type::kString)) {
    out.Append(value.text());
  } else if (!value.is(Type::kUndefined)) {
    AppendRepr(value, out);
  }
}

Value Repr(const Value& value) {
  Text text;
  AppendRepr(value, text);
  return Value(std::move(text));
}

Value Str(const Value& value) {
  if (value.is(Type::kString)) return value;
  return value.is(Type::kUndefined) ? Value(Text()) : Repr(value);
}

Text ToJson(const Value& value, const JsonStyle& style) {
  Text out;
  JsonWriter(style, out).Write(value, 0);
  return out;
}

}  // namespace tandem::jinja
