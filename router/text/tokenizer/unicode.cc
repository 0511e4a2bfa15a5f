#include "router/text/tokenizer/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

namespace tandem {
namespace {

// Printable Latin-1 bytes stand for themselves; the other 68 take U+0100 onwards, in order.
struct ByteAlphabet {
  std::array<char32_t, 256> code_of_byte{};
  std::array<int16_t, 256 + 68> byte_of_code{};

  constexpr ByteAlphabet() {
    byte_of_code.fill(-1);
    char32_t next = 256;
    for (int byte = 0; byte < 256; ++byte) {
      const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      code_of_byte[byte] = printable ? byte : next++;
      byte_of_code[code_of_byte[byte]] = byte;
    }
  }
};
constexpr ByteAlphabet kAlphabet;

int CombiningClass(int32_t code) { return utf8proc_get_property(code)->combining_class; }

// utf8proc's own ordering takes quadratic time on a long run of marks.
void OrderCombiningMarks(std::vector<int32_t>& codes) {
  for (auto run = codes.begin(); run != codes.end();) {
    const auto end =
        std::find_if(run, codes.end(), [](int32_t code) { return CombiningClass(code) == 0; });
    if (end - run > 1) {
      std::stable_sort(run, end,
                       [](int32_t a, int32_t b) { return CombiningClass(a) < CombiningClass(b); });
    }
    run = end == codes.end() ? end : end + 1;
  }
}

}  // namespace

Utf8Char FirstChar(std::string_view bytes) {
  const uint8_t lead = bytes[0];
  if (lead < 0x80) return {Utf8Char::kValid, 1, lead};
  if (lead < 0xC2 || lead > 0xF4) return {Utf8Char::kInvalid, 1};
  const size_t size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  // The second byte's range rules out overlong forms, surrogates and codes past U+10FFFF.
  uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  char32_t code = lead & (0x7F >> size);
  for (size_t i = 1; i < size; ++i) {
    if (i == bytes.size()) return {Utf8Char::kTruncated, i};
    const uint8_t byte = bytes[i];
    if (byte < low || byte > high) return {Utf8Char::kInvalid, i};
    code = code << 6 | (byte & 0x3F);
    low = 0x80;
    high = 0xBF;
  }
  return {Utf8Char::kValid, size, code};
}

size_t LastCharOffset(std::string_view text) {
  size_t at = text.size() - 1;
  while (at > 0 && text.size() - at < 4 && IsContinuationByte(text[at])) --at;
  return at;
}

std::optional<size_t> FindInvalidUtf8(std::string_view bytes) {
  for (size_t at = 0; at < bytes.size();) {
    const Utf8Char next = FirstChar(bytes.substr(at));
    if (next.kind != Utf8Char::kValid) return at;
    at += next.size;
  }
  return std::nullopt;
}

void AppendUtf8(char32_t code, std::string& text) {
  uint8_t bytes[4];
  const size_t size = utf8proc_encode_char(code, bytes);
  text.append(reinterpret_cast<const char*>(bytes), size);
}

bool IsWhiteSpace(char32_t code) {
  if ((code >= '\t' && code <= '\r') || code == 0x85) return true;
  const utf8proc_category_t category = utf8proc_category(code);
  return category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
}

bool IsWordCharacter(char32_t code) {
  const utf8proc_category_t category = utf8proc_category(code);
  // Letters, marks, decimal digits and letter numbers are adjacent in utf8proc's enumeration.
  if (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) return true;
  const auto within = [code](char32_t first, char32_t last) {
    return code >= first && code <= last;
  };
  const bool enclosed_letter = within(0x24B6, 0x24E9) || within(0x1F130, 0x1F149) ||
                               within(0x1F150, 0x1F169) || within(0x1F170, 0x1F189);
  const bool joiner = within(0x200C, 0x200D);
  return category == UTF8PROC_CATEGORY_PC || enclosed_letter || joiner;
}

std::string ToNormalForm(std::string_view text, NormalForm form) {
  const auto options = static_cast<utf8proc_option_t>(
      UTF8PROC_STABLE | (form.composed ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
      (form.compatible ? UTF8PROC_COMPAT : 0));
  std::vector<int32_t> codes;
  codes.reserve(text.size());
  while (!text.empty()) {
    const Utf8Char next = FirstChar(text);
    text.remove_prefix(next.size);
    constexpr int kMaxParts = 18;  // U+FDFA; Unicode promises that none will be longer.
    int32_t parts[kMaxParts];
    const auto count = utf8proc_decompose_char(next.code, parts, kMaxParts, options, nullptr);
    codes.insert(codes.end(), parts, parts + count);
  }
  OrderCombiningMarks(codes);
  codes.resize(utf8proc_normalize_utf32(codes.data(), codes.size(), options));
  std::string result;
  for (const int32_t code : codes) AppendUtf8(code, result);
  return result;
}

std::string SpellBytes(std::string_view bytes) {
  std::string spelling;
  for (const uint8_t byte : bytes) {
    const char32_t code = kAlphabet.code_of_byte[byte];
    if (code < 0x80) {
      spelling.push_back(code);
    } else {
      AppendUtf8(code, spelling);
    }
  }
  return spelling;
}

std::optional<std::string> UnspellBytes(std::string_view spelling) {
  std::string bytes;
  while (!spelling.empty()) {
    const Utf8Char next = FirstChar(spelling);
    if (next.code >= kAlphabet.byte_of_code.size() || kAlphabet.byte_of_code[next.code] < 0) {
      return std::nullopt;
    }
    bytes.push_back(kAlphabet.byte_of_code[next.code]);
    spelling.remove_prefix(next.size);
  }
  return bytes;
}

}  // namespace tandem
