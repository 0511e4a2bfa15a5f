#pragma once

#include <cstddef>
#include <filesystem>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/sampling/token.h"
#include "router/text/marked_text.h"

namespace tandem {

// The BPE tokenizer of a Hugging Face model folder, byte-level or with byte fallback. Thread-safe.
class Tokenizer {
 public:
  // What a Detokenizer must do beyond joining pieces.
  struct Decoding {
    bool byte_fallback = false;       // Each invalid byte is a U+FFFD of its own.
    bool strips_first_token = false;  // A text's first token loses its leading spaces.
    int stripped_spaces = 0;          // A text loses up to so many leading spaces.
  };

  static constexpr size_t kNoLimit = std::numeric_limits<size_t>::max();

  // Reads tokenizer.json, or else tiktoken.model, with tokenizer_config.json; or Mistral's
  // tekken.json. A step or an option that is not implemented is refused by name.
  static absl::StatusOr<std::unique_ptr<Tokenizer>> Load(const std::filesystem::path& model_folder);

  ~Tokenizer();

  // Encodes raw text: special tokens in it are recognised, and the post-processor's tokens are
  // added, except that a text that begins with BOS gets no second one. Invalid UTF-8 is an error.
  absl::StatusOr<std::vector<TokenId>> EncodeText(std::string_view text) const;

  // EncodeText in two steps: the text's own tokens, and then the post-processor's. Encoding ends
  // with OutOfRange as soon as there are more than `max_tokens`, so a long text costs little more
  // than a look at its bytes.
  absl::StatusOr<std::vector<TokenId>> EncodeBareText(std::string_view text,
                                                      size_t max_tokens = kNoLimit) const;
  std::vector<TokenId> AddSpecialTokens(std::vector<TokenId> ids) const;

  // Encodes a rendered chat prompt and adds nothing. A special token or one like <｜User｜> that
  // overlaps a literal span stays ordinary text; other added tokens, such as <think>, match
  // anywhere. `max_tokens` is as above.
  absl::StatusOr<std::vector<TokenId>> EncodePrompt(const MarkedText& prompt,
                                                    size_t max_tokens = kNoLimit) const;

  // The highest id plus one.
  int size() const { return pieces_.size(); }

  // The bytes that `id` stands for in the middle of a text, which may be part of a character.
  // Empty for an id that the tokenizer lacks: models pad their vocabulary.
  std::string_view Piece(TokenId id) const {
    return id >= 0 && id < size() ? pieces_[id] : std::string_view();
  }

  bool IsSpecial(TokenId id) const { return id >= 0 && id < size() && special_[id]; }

  // The id of `token` as tokenizer.json spells it.
  std::optional<TokenId> Find(std::string_view token) const;

  const Decoding& decoding() const { return decoding_; }

 private:
  struct Encoder;

  Tokenizer();

  std::unique_ptr<Encoder> encoder_;
  std::vector<std::string> pieces_;  // By id.
  std::vector<bool> special_;        // By id.
  Decoding decoding_;
};

}  // namespace tandem
