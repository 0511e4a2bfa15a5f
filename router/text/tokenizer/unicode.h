#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace tandem {

// What the start of a byte string is, as UTF-8.
struct Utf8Char {
  enum Kind { kValid, kTruncated, kInvalid };
  Kind kind = kInvalid;
  size_t size = 1;    // Bytes; unless valid, the longest run that one U+FFFD stands for.
  char32_t code = 0;  // Set if valid.
};

// `bytes` must not be empty.
Utf8Char FirstChar(std::string_view bytes);

inline bool IsContinuationByte(char byte) { return (byte & 0xC0) == 0x80; }

// Where the last character of `text` begins. `text` must not be empty.
size_t LastCharOffset(std::string_view text);

// The offset of the first byte that is not part of a whole character, if there is one.
std::optional<size_t> FindInvalidUtf8(std::string_view bytes);

void AppendUtf8(char32_t code, std::string& text);

bool IsWhiteSpace(char32_t code);
bool IsWordCharacter(char32_t code);

// One of the four Unicode normal forms.
struct NormalForm {
  bool composed = true;
  bool compatible = false;
};

// `text` must be valid UTF-8.
std::string ToNormalForm(std::string_view text, NormalForm form);

// Byte-level vocabularies spell each byte as one printable character.
std::string SpellBytes(std::string_view bytes);
// The inverse; nothing if `spelling` has a character that stands for no byte.
std::optional<std::string> UnspellBytes(std::string_view spelling);

}  // namespace tandem
