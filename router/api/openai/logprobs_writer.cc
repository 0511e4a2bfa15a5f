#include "router/api/openai/logprobs_writer.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "router/text/tokenizer/unicode.h"

namespace tandem {
namespace {

// JSON has no infinity. This is OpenAI's stand-in.
constexpr double kImpossibleLogprob = -9999;

// As a double, the number reads back to the float's own bits.
std::string LogprobJson(float value) {
  std::array<char, 32> digits;
  const double number = std::isfinite(value) ? value : kImpossibleLogprob;
  std::string json(digits.data(), std::to_chars(digits.begin(), digits.end(), number).ptr);
  if (json.find_first_of(".e") == std::string::npos) json += ".0";
  return json;
}

size_t CountCharacters(std::string_view text) {
  return text.size() - std::ranges::count_if(text, IsContinuationByte);
}

// Appends a token's entry without its closing brace, so that the caller can add members.
void AppendChatLogprob(std::string_view piece, float logprob, std::string& json) {
  absl::StrAppend(&json, R"({"token":)", TokenJson(piece), R"(,"logprob":)", LogprobJson(logprob),
                  R"(,"bytes":[)");
  const char* separator = "";
  for (const unsigned char byte : piece) {
    absl::StrAppend(&json, std::exchange(separator, ","), static_cast<int>(byte));
  }
  json += ']';
}

// The alternatives and the token itself. Where two have one spelling, the likelier comes first and
// stays.
std::string TopLogprobsJson(const v1::Token& token) {
  std::vector<std::string> names;
  std::string json;
  const auto add = [&](std::string_view piece, float logprob) {
    std::string name = TokenJson(piece);
    if (std::ranges::find(names, name) != names.end()) return;
    absl::StrAppend(&json, names.empty() ? "{" : ",", name, ":", LogprobJson(logprob));
    names.push_back(std::move(name));
  };
  for (const v1::Alternative& other : token.top()) add(other.piece(), other.logprob());
  add(token.piece(), token.logprob());
  return json + '}';
}

}  // namespace

std::string TokenJson(std::string_view piece) {
  const bool is_text = !FindInvalidUtf8(piece);
  std::string json = is_text ? "\"" : "\"bytes:";
  for (const unsigned char byte : piece) {
    if (!is_text) {
      absl::StrAppend(&json, "\\\\x", absl::Hex(byte, absl::kZeroPad2));
    } else if (byte < ' ' || byte == '"' || byte == '\\') {
      absl::StrAppend(&json, "\\u", absl::Hex(byte, absl::kZeroPad4));
    } else {
      json += static_cast<char>(byte);
    }
  }
  return json + '"';
}

std::string JoinAsUtf8(const std::vector<std::string_view>& pieces) {
  const std::string joined = absl::StrJoin(pieces, "");
  std::string_view bytes = joined;
  std::string text;
  while (!bytes.empty()) {
    const Utf8Char next = FirstChar(bytes);
    text += next.kind == Utf8Char::kValid ? bytes.substr(0, next.size) : "\uFFFD";
    bytes.remove_prefix(next.size);
  }
  return text;
}

size_t TextOffsets::Add(std::string_view piece) {
  uncounted_ += piece;
  std::string_view rest = uncounted_;
  while (rest.size() > piece.size()) {
    const Utf8Char next = FirstChar(rest);
    if (next.kind == Utf8Char::kTruncated || rest.size() - next.size < piece.size()) break;
    rest.remove_prefix(next.size);
    ++characters_;
  }
  uncounted_.erase(0, uncounted_.size() - rest.size());
  return characters_;
}

void JsonArrayText::Add(std::string_view items) {
  if (!items_.empty()) items_.Append(",");
  items_.Append(items);
}

void JsonArrayText::MoveTo(absl::Cord& json) {
  json.Append("[");
  json.Append(std::exchange(items_, {}));
  json.Append("]");
}

// Offsets count back from the end of the text, because a tokenizer may put a start token or a space
// before it.
void LogprobsWriter::AddEcho(const Echo& echo) {
  const size_t characters = CountCharacters(echo.text);
  const size_t spelled = CountCharacters(JoinAsUtf8(echo.pieces));
  const size_t added = spelled - std::min(spelled, characters);
  TextOffsets walk;
  for (const std::string_view piece : echo.pieces) {
    const size_t offset = walk.Add(piece);
    text_offset_.Add(absl::StrCat(offset - std::min(offset, added)));
  }
  offsets_ = TextOffsets(characters);
  v1::Token unscored;
  unscored.set_piece(echo.pieces.at(0));
  AddScore(unscored);
}

void LogprobsWriter::Add(const v1::GenerateResponse& piece) {
  for (const v1::Token& token : piece.prompt_logprobs()) AddScore(token);
  for (const v1::Token& token : piece.tokens()) {
    if (kind_ == CompletionKind::kChat) {
      AddChatEntry(token);
    } else {
      AddScore(token);
      text_offset_.Add(absl::StrCat(offsets_.Add(token.piece())));
    }
  }
}

void LogprobsWriter::AddChatEntry(const v1::Token& token) {
  std::string entry;
  AppendChatLogprob(token.piece(), token.logprob(), entry);
  entry += R"(,"top_logprobs":[)";
  const char* separator = "";
  for (const v1::Alternative& other : token.top()) {
    entry += std::exchange(separator, ",");
    AppendChatLogprob(other.piece(), other.logprob(), entry);
    entry += '}';
  }
  entry += "]}";
  content_.Add(entry);
}

void LogprobsWriter::AddScore(const v1::Token& token) {
  tokens_.Add(TokenJson(token.piece()));
  token_logprobs_.Add(token.has_logprob() ? LogprobJson(token.logprob()) : "null");
  top_logprobs_.Add(token.has_logprob() ? TopLogprobsJson(token) : "null");
}

void LogprobsWriter::MoveTo(absl::Cord& json) {
  if (kind_ == CompletionKind::kChat) {
    json.Append(R"({"refusal":null,"content":)");
    content_.MoveTo(json);
  } else {
    json.Append(R"({"tokens":)");
    tokens_.MoveTo(json);
    json.Append(R"(,"token_logprobs":)");
    token_logprobs_.MoveTo(json);
    json.Append(R"(,"top_logprobs":)");
    top_logprobs_.MoveTo(json);
    json.Append(R"(,"text_offset":)");
    text_offset_.MoveTo(json);
  }
  json.Append("}");
}

size_t LogprobsWriter::bytes() const {
  return content_.bytes() + tokens_.bytes() + token_logprobs_.bytes() + top_logprobs_.bytes() +
         text_offset_.bytes();
}

}  // namespace tandem
