#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/cord.h"
#include "proto/runtime/files.h"
#include "router/api/openai/logprobs_writer.h"
#include "router/api/openai/request_reader.h"
#include "tandem/v1/inference.pb.h"

namespace tandem {

// Writes the JSON of one request's reply, whole or in chunks. Each piece is written as it comes, so
// no step takes long. Choice i answers prompt i / n.
class ReplyWriter {
 public:
  ReplyWriter(const ReplyOptions& options, size_t prompts, std::string id, std::string model);

  // With options.echo, this comes before a choice's first piece.
  void AddEcho(int choice, Echo echo);
  void Add(int choice, v1::GenerateResponse piece);

  // For a stream: what has been added to a choice since its last chunk, unless that has nothing for
  // the client. The first must wait for all of the prompt's log probabilities.
  std::optional<absl::Cord> TakeChunk(int choice);
  absl::Cord UsageChunk() const;
  // For a reply that is not streamed: all of it, once every choice has finished.
  absl::Cord TakeWhole();

  // The memory of what has been added and not taken.
  size_t bytes() const { return bytes_; }

 private:
  struct Choice {
    LogprobsWriter logprobs;
    JsonArrayText token_ids;
    // The responses since the last chunk, merged, without their tokens.
    v1::GenerateResponse unwritten;
    absl::Cord finished;  // Its JSON, for a whole reply.
    size_t bytes = 0;     // The memory of the four members above.
    std::string fingerprint;
    bool begun = false;  // It has had a chunk.
    int tool_calls = 0;  // How many tool calls its chunks have begun.
  };

  void Record(int choice, const v1::GenerateResponse& piece);
  void Recount(Choice& choice);
  absl::Cord TakeChoice(int index);
  // `usage` is JSON, or empty for no such member.
  absl::Cord Envelope(const std::string& fingerprint, absl::Cord choices,
                      std::string_view usage) const;
  Json Message(Choice& choice) const;
  std::string Usage() const;

  ReplyOptions options_;
  std::string id_;
  std::string model_;
  std::vector<std::string> fingerprints_;  // Each that a choice has run under, the latest last.
  std::vector<Choice> choices_;
  size_t bytes_ = 0;
  size_t prompt_tokens_ = 0;
  size_t cached_tokens_ = 0;
  size_t drafted_tokens_ = 0;
  size_t accepted_tokens_ = 0;
  size_t completion_tokens_ = 0;
};

}  // namespace tandem
