#include "router/api/openai/logprobs_writer.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <ranges>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "router/text/tokenizer/unicode.h"

namespace tandem {
namespace {

// JSON has no infinity. This is OpenAI's stand-in.
constexpr double kImpossibleLogprob = -9999;

size_t CountCharacters(std::string_view text) {
  return text.size() - std::ranges::count_if(text, IsContinuationByte);
}

// Appends a token's entry without its closing brace, so that the caller can add members.
void AppendChatLogprob(std::string_view name, std::string_view piece, float logprob,
                       std::string& json) {
  absl::StrAppend(&json, R"({"token":)", name, R"(,"logprob":)", LogprobJson(logprob),
                  R"(,"bytes":[)");
  const char* separator = "";
  for (const unsigned char byte : piece) {
    absl::StrAppend(&json, std::exchange(separator, ","), static_cast<int>(byte));
  }
  json += ']';
}

std::string IdJson(uint32_t id) { return absl::StrCat("\"token_id:", id, "\""); }

// Likewise for /inference/v1/generate. Its clients read `token_id`, or those of older vLLMs
// `token`.
void AppendIdLogprob(uint32_t id, float logprob, uint32_t rank, std::string& json) {
  absl::StrAppend(&json, R"({"token_id":)", id, R"(,"token":)", IdJson(id), R"(,"logprob":)",
                  LogprobJson(logprob), R"(,"rank":)", rank);
}

}  // namespace

std::string LogprobJson(float value) {
  std::array<char, 32> digits;
  const double number = std::isfinite(value) ? value : kImpossibleLogprob;
  std::string json(digits.data(), std::to_chars(digits.begin(), digits.end(), number).ptr);
  if (json.find_first_of(".e") == std::string::npos) json += ".0";
  return json;
}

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
  unscored.set_id(echo.first_token);
  unscored.set_piece(echo.pieces.at(0));
  AddScore(unscored);
}

void LogprobsWriter::Add(const v1::GenerateResponse& piece) {
  if (options_->echo) {
    for (const v1::Token& token : piece.prompt_logprobs()) AddScore(token);
  }
  for (const v1::Token& token : piece.tokens()) {
    if (kind_ == CompletionKind::kChat) {
      AddChatEntry(token);
    } else if (kind_ == CompletionKind::kTokens) {
      AddIdEntry(token);
    } else {
      AddScore(token);
      text_offset_.Add(absl::StrCat(offsets_.Add(token.piece())));
    }
  }
}

// A token of the prompt was not sampled, so it has only the model's own.
float LogprobsWriter::LogprobOf(const v1::Token& token) const {
  const bool is_sampled = options_->sampled_logprobs && token.has_sampled_logprob();
  return is_sampled ? token.sampled_logprob() : token.logprob();
}

template <class Token>
std::string LogprobsWriter::NameOf(const Token& token) const {
  return options_->tokens_as_ids ? IdJson(token.id()) : TokenJson(token.piece());
}

// The alternatives and the token itself. Where two have one spelling, the likelier comes first and
// stays.
std::string LogprobsWriter::TopLogprobsJson(const v1::Token& token) const {
  std::vector<std::string> names;
  std::string json;
  const auto add = [&](std::string name, float logprob) {
    if (std::ranges::find(names, name) != names.end()) return;
    absl::StrAppend(&json, names.empty() ? "{" : ",", name, ":", LogprobJson(logprob));
    names.push_back(std::move(name));
  };
  for (const v1::Alternative& other : token.top() | std::views::take(options_->top_logprobs)) {
    add(NameOf(other), other.logprob());
  }
  add(NameOf(token), LogprobOf(token));
  return json + '}';
}

void LogprobsWriter::AddChatEntry(const v1::Token& token) {
  std::string entry;
  AppendChatLogprob(NameOf(token), token.piece(), LogprobOf(token), entry);
  entry += R"(,"top_logprobs":[)";
  const char* separator = "";
  for (const v1::Alternative& other : token.top() | std::views::take(options_->top_logprobs)) {
    entry += std::exchange(separator, ",");
    AppendChatLogprob(NameOf(other), other.piece(), other.logprob(), entry);
    entry += '}';
  }
  entry += "]}";
  content_.Add(entry);
}

// Its top_logprobs are the token itself, and then the other alternatives.
void LogprobsWriter::AddIdEntry(const v1::Token& token) {
  std::string own;
  AppendIdLogprob(token.id(), LogprobOf(token), token.rank(), own);
  std::string entry = absl::StrCat(own, R"(,"top_logprobs":[)", own, "}");
  uint32_t rank = 0;
  for (const v1::Alternative& other : token.top() | std::views::take(options_->top_logprobs)) {
    ++rank;
    if (other.id() == token.id()) continue;
    entry += ',';
    AppendIdLogprob(other.id(), other.logprob(), rank, entry);
    entry += '}';
  }
  entry += "]}";
  content_.Add(entry);
}

void LogprobsWriter::AddScore(const v1::Token& token) {
  tokens_.Add(NameOf(token));
  token_logprobs_.Add(token.has_logprob() ? LogprobJson(LogprobOf(token)) : "null");
  top_logprobs_.Add(token.has_logprob() ? TopLogprobsJson(token) : "null");
}

void LogprobsWriter::MoveTo(absl::Cord& json) {
  if (kind_ != CompletionKind::kText) {
    json.Append(kind_ == CompletionKind::kChat ? R"({"refusal":null,"content":)"
                                               : R"({"content":)");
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
