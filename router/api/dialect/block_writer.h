#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "router/api/dialect/reply_writer.h"

namespace tandem {

// A run of reasoning, a run of the answer's text, or one tool call.
struct OutputBlock {
  enum class Kind { kReasoning, kText, kCall };

  Kind kind = Kind::kText;
  size_t index = 0;  // Among all blocks of the reply.
  std::string text;  // Of a call, its arguments.
  std::string call_id;
  std::string name;
  bool is_cut = false;  // The output ran out of tokens, or failed, inside it.
};

// The base of the dialects whose reply is one choice as a list of blocks. It divides the pieces
// into blocks and keeps them. For a stream it also calls the On methods, which queue events.
class BlockWriter : public ReplyWriter {
 public:
  explicit BlockWriter(ReplyContext context);

  void Begin(int choice, std::span<const TokenId> prompt) final;
  void Add(int choice, v1::GenerateResponse piece) final;
  ServerEvents TakeEvents(int choice) final;
  ServerEvents KeepAlive() final;
  ServerEvents EndEvents() final;
  ServerEvents FailureEvents(const absl::Status& error) final;
  size_t bytes() const final;

 protected:
  // OnStart comes first, and OnEnd or OnFailure last.
  virtual void OnStart() = 0;
  virtual void OnBlockStart(const OutputBlock& block) = 0;
  virtual void OnBlockDelta(const OutputBlock& block, std::string_view delta) = 0;
  virtual void OnBlockEnd(const OutputBlock& block) = 0;
  virtual void OnKeepAlive() = 0;
  virtual void OnEnd() = 0;
  virtual void OnFailure(const absl::Status& error) = 0;

  // Queues an event that is named by its member "type".
  void Emit(const Json& event);
  void Emit(std::string name, absl::Cord data);

  // Adds Tandem's own members to an object that describes the reply: the seed, the fingerprints
  // and, if they were asked for and the output has ended, the token ids.
  void AddOwnMembers(Json& reply) const;

  const ReplyContext& context() const { return context_; }
  const std::vector<OutputBlock>& blocks() const { return blocks_; }
  // The pieces merged, without their output. It has the finish reason and the usage at the end.
  const v1::GenerateResponse& outcome() const { return outcome_; }
  size_t prompt_length() const { return prompt_length_; }  // 0 until the first piece.
  size_t reasoning_tokens() const { return reasoning_tokens_; }

 private:
  bool streams() const { return context_.request.reply.stream; }
  void StartOnce();
  void AddText(OutputBlock::Kind kind, std::string_view text);
  void Open(OutputBlock block);
  void Extend(OutputBlock& block, std::string_view text);
  void CloseLast();

  const ReplyContext context_;
  std::vector<OutputBlock> blocks_;
  std::vector<size_t> block_of_call_;
  v1::GenerateResponse outcome_;
  std::vector<TokenId> prompt_ids_;  // These two stay empty unless the client asked for them.
  std::vector<TokenId> output_ids_;
  size_t prompt_length_ = 0;
  size_t output_length_ = 0;
  size_t reasoning_tokens_ = 0;
  size_t block_bytes_ = 0;
  ServerEvents events_;
  bool started_ = false;
};

}  // namespace tandem
