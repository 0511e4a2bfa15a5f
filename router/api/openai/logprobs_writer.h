#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/cord.h"
#include "router/api/dialect/completion_request.h"
#include "tandem/v1/inference.pb.h"

namespace tandem {

enum class CompletionKind {
  kChat,    // /v1/chat/completions
  kText,    // /v1/completions
  kTokens,  // /inference/v1/generate
};

// A prompt, as a reply repeats it.
struct Echo {
  std::string text;
  // The text of each token. Needed only with log probabilities.
  std::vector<std::string_view> pieces;
  uint32_t first_token = 0;
};

// Follows where in a text, counted in characters, each of its tokens begins.
class TextOffsets {
 public:
  explicit TextOffsets(size_t start = 0) : characters_(start) {}

  // A token that begins inside a character gets that character's offset.
  size_t Add(std::string_view piece);

 private:
  size_t characters_;
  std::string uncounted_;
};

// A JSON array that is kept as text, which takes a tenth of the memory of a tree.
class JsonArrayText {
 public:
  // `items` is the JSON text of one or more items, with commas between them.
  void Add(std::string_view items);
  // Moves the array to the end of `json`, and starts an empty one.
  void MoveTo(absl::Cord& json);
  size_t bytes() const { return items_.size(); }

 private:
  absl::Cord items_;
};

// Writes the `logprobs` object of one choice, as its tokens come.
class LogprobsWriter {
 public:
  // `options` must outlive it.
  LogprobsWriter(CompletionKind kind, const ReplyOptions& options)
      : kind_(kind), options_(&options) {}

  // Call this before Add. The responses must then bring log probabilities for all of the prompt's
  // tokens but the first.
  void AddEcho(const Echo& echo);
  void Add(const v1::GenerateResponse& piece);
  // Moves the object for the tokens since the last call to the end of `json`.
  void MoveTo(absl::Cord& json);
  size_t bytes() const;

 private:
  float LogprobOf(const v1::Token& token) const;
  // A token or an alternative, as a JSON string.
  template <class Token>
  std::string NameOf(const Token& token) const;
  std::string TopLogprobsJson(const v1::Token& token) const;
  void AddChatEntry(const v1::Token& token);
  void AddIdEntry(const v1::Token& token);
  void AddScore(const v1::Token& token);

  CompletionKind kind_;
  const ReplyOptions* options_;
  JsonArrayText content_;  // For a chat or tokens.
  JsonArrayText tokens_;   // This and the next three are the parallel arrays of /v1/completions.
  JsonArrayText token_logprobs_;
  JsonArrayText top_logprobs_;
  JsonArrayText text_offset_;
  TextOffsets offsets_;
};

// A number that reads back to the float's own bits, or -9999 if it is not finite.
std::string LogprobJson(float value);

// A token as a JSON string. One that is not whole characters is spelled as OpenAI spells it:
// "bytes:\xf0\x9f".
std::string TokenJson(std::string_view piece);

// The pieces in a row, with U+FFFD for whatever is not UTF-8.
std::string JoinAsUtf8(const std::vector<std::string_view>& pieces);

}  // namespace tandem
