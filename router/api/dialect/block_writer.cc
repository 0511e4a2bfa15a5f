#include "router/api/dialect/block_writer.h"

#include <nlohmann/json.hpp>
#include <utility>

namespace tandem {

BlockWriter::BlockWriter(ReplyContext context) : context_(std::move(context)) {
  outcome_.set_seed(context_.request.reply.seed);
}

void BlockWriter::Begin(int /*choice*/, std::span<const TokenId> prompt) {
  prompt_length_ = prompt.size();
  if (context_.request.reply.token_ids) prompt_ids_.assign(prompt.begin(), prompt.end());
}

void BlockWriter::Add(int /*choice*/, v1::GenerateResponse piece) {
  if (!piece.weight_version().empty()) outcome_.set_weight_version(piece.weight_version());
  if (!piece.fingerprint().empty()) {
    outcome_.set_fingerprint(piece.fingerprint());
    *outcome_.mutable_earlier_fingerprints() = piece.earlier_fingerprints();
  }
  output_length_ += piece.tokens_size();
  if (context_.request.reply.token_ids) {
    for (const v1::Token& token : piece.tokens()) output_ids_.push_back(token.id());
  }
  StartOnce();

  if (!piece.reasoning().empty()) reasoning_tokens_ = output_length_;
  AddText(OutputBlock::Kind::kReasoning, piece.reasoning());
  // One piece may hold the end of a call, some text and the start of the next call.
  for (const v1::ToolCall& call : piece.tool_calls()) {
    if (call.index() >= block_of_call_.size()) continue;
    Extend(blocks_[block_of_call_[call.index()]], call.arguments_json());
  }
  AddText(OutputBlock::Kind::kText, piece.text());
  const size_t earlier_calls = block_of_call_.size();
  for (const v1::ToolCall& call : piece.tool_calls()) {
    if (call.index() < earlier_calls) continue;
    if (call.index() >= block_of_call_.size()) {
      block_of_call_.push_back(blocks_.size());
      Open({.kind = OutputBlock::Kind::kCall, .call_id = call.id(), .name = call.name()});
    }
    Extend(blocks_.back(), call.arguments_json());
  }

  if (piece.finish_reason() == v1::FINISH_REASON_UNSPECIFIED) return;
  outcome_.set_finish_reason(piece.finish_reason());
  *outcome_.mutable_usage() = piece.usage();
  if (piece.has_stop_string()) outcome_.set_stop_string(piece.stop_string());
  if (!blocks_.empty()) blocks_.back().is_cut = piece.finish_reason() == v1::FINISH_REASON_LENGTH;
}

ServerEvents BlockWriter::TakeEvents(int /*choice*/) { return std::exchange(events_, {}); }

ServerEvents BlockWriter::KeepAlive() {
  StartOnce();
  OnKeepAlive();
  return TakeEvents(0);
}

// The last block ends only here, since a generation can still fail after its last piece. A client
// may act on a call as soon as its block has ended.
ServerEvents BlockWriter::EndEvents() {
  CloseLast();
  OnEnd();
  return TakeEvents(0);
}

ServerEvents BlockWriter::FailureEvents(const absl::Status& error) {
  if (!blocks_.empty()) blocks_.back().is_cut = true;
  OnFailure(error);
  return TakeEvents(0);
}

size_t BlockWriter::bytes() const {
  // A block's text is in a string that doubles, and a stream's last events repeat it four times.
  constexpr size_t kTextCopies = 6;
  constexpr size_t kBytesPerId = 48;  // As a number, in a JSON array, and as text.
  return kTextCopies * block_bytes_ + kBytesPerId * (prompt_ids_.size() + output_ids_.size());
}

void BlockWriter::Emit(const Json& event) {
  Emit(event["type"].get<std::string>(), absl::Cord(ToText(event)));
}

void BlockWriter::Emit(std::string name, absl::Cord data) {
  events_.push_back({std::move(name), std::move(data)});
}

void BlockWriter::AddOwnMembers(Json& reply) const {
  reply["seed"] = outcome_.seed();
  if (!outcome_.fingerprint().empty()) reply["system_fingerprint"] = outcome_.fingerprint();
  if (!outcome_.weight_version().empty()) reply["weight_version"] = outcome_.weight_version();
  for (const std::string& earlier : outcome_.earlier_fingerprints()) {
    reply["earlier_fingerprints"].push_back(earlier);
  }
  const bool has_ended = outcome_.finish_reason() != v1::FINISH_REASON_UNSPECIFIED;
  if (context_.request.reply.token_ids && has_ended) {
    reply["prompt_token_ids"] = prompt_ids_;
    reply["token_ids"] = output_ids_;
  }
}

void BlockWriter::StartOnce() {
  if (streams() && !std::exchange(started_, true)) OnStart();
}

void BlockWriter::AddText(OutputBlock::Kind kind, std::string_view text) {
  if (text.empty()) return;
  if (blocks_.empty() || blocks_.back().kind != kind) Open({.kind = kind});
  Extend(blocks_.back(), text);
}

void BlockWriter::Open(OutputBlock block) {
  CloseLast();
  block.index = blocks_.size();
  block_bytes_ += sizeof(block) + block.name.size();
  blocks_.push_back(std::move(block));
  if (streams()) OnBlockStart(blocks_.back());
}

void BlockWriter::Extend(OutputBlock& block, std::string_view text) {
  if (text.empty()) return;
  block.text += text;
  block_bytes_ += text.size();
  if (streams()) OnBlockDelta(block, text);
}

void BlockWriter::CloseLast() {
  if (streams() && !blocks_.empty()) OnBlockEnd(blocks_.back());
}

}  // namespace tandem
