#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "proto/support/files.h"
#include "router/api/http/request_reader.h"
#include "tandem/v1/inference.pb.h"

namespace tandem {

// A prompt, as a reply repeats it.
struct Echo {
  std::string text;
  std::vector<std::string_view> pieces;  // Of its tokens. Needed only with log probabilities.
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

// Writes the JSON of one request's reply, whole or in chunks. Choice i answers prompt i / n.
class ReplyWriter {
 public:
  ReplyWriter(const ReplyOptions& options, int prompts, std::string id, std::string model);

  // With options.echo, needed for every prompt before anything is written.
  void SetEcho(int prompt, Echo echo);

  // The chunk for the next piece of a choice, unless the piece has nothing for the client.
  // A choice's first piece must hold all of its prompt's log probabilities.
  std::optional<std::string> Chunk(int choice, const v1::GenerateResponse& piece);
  std::string UsageChunk() const;

  std::string Whole(const std::vector<v1::GenerateResponse>& choices);

 private:
  struct Progress {
    bool begun = false;
    int tool_calls = 0;
    TextOffsets offsets;
  };

  void Record(int choice, const v1::GenerateResponse& piece);
  Json Envelope(Json choices) const;
  Json Choice(int choice, const v1::GenerateResponse& piece);
  Json Message(const v1::GenerateResponse& piece, Progress& progress) const;
  Json Usage() const;

  const ReplyOptions options_;
  std::string id_;
  std::string model_;
  std::string fingerprint_;
  std::vector<Echo> echoes_;        // By prompt.
  std::vector<Progress> progress_;  // By choice.
  size_t prompt_tokens_ = 0;
  size_t cached_tokens_ = 0;
  size_t drafted_tokens_ = 0;
  size_t accepted_tokens_ = 0;
  size_t completion_tokens_ = 0;
};

// The pieces in a row, with U+FFFD for whatever is not UTF-8.
std::string JoinAsUtf8(const std::vector<std::string_view>& pieces);

}  // namespace tandem
