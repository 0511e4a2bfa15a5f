#include "router/api/anthropic/messages_writer.h"

#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "router/api/anthropic/errors.h"
#include "router/api/dialect/block_writer.h"
#include "router/api/http/status_code.h"

namespace tandem {
namespace {

// Some clients drop reasoning that has no signature. Tandem never reads one.
constexpr std::string_view kThinkingSignature = "unsigned";

class MessagesWriter final : public BlockWriter {
 public:
  using BlockWriter::BlockWriter;

  absl::Cord TakeWhole() override {
    Json message = MessageHead();
    message.update(Ending());
    message["usage"] = FinalUsage();
    absl::Cord json = Unclosed(message);
    json.Append(R"(,"content":[)");
    for (const OutputBlock& block : blocks()) {
      if (block.index > 0) json.Append(",");
      json.Append(WholeBlock(block));
    }
    json.Append("]}");
    return json;
  }

 private:
  using Kind = OutputBlock::Kind;

  // How much of the prompt was cached is known only at the end, so message_delta corrects the
  // usage.
  void OnStart() override {
    Json message = MessageHead();
    message["content"] = Json::array();
    message["usage"] = {{"input_tokens", prompt_length()}, {"output_tokens", 0}};
    Emit({{"type", "message_start"}, {"message", std::move(message)}});
  }

  void OnKeepAlive() override { Emit({{"type", "ping"}}); }

  void OnBlockStart(const OutputBlock& block) override {
    Json content = ContentBlock(block);
    if (block.kind == Kind::kReasoning) content["signature"] = "";
    if (block.kind == Kind::kCall) content["input"] = Json::object();
    Emit({{"type", "content_block_start"}, {"index", block.index}, {"content_block", content}});
  }

  void OnBlockDelta(const OutputBlock& block, std::string_view delta) override {
    if (block.kind == Kind::kReasoning) SendDelta(block, "thinking_delta", "thinking", delta);
    if (block.kind == Kind::kText) SendDelta(block, "text_delta", "text", delta);
    if (block.kind == Kind::kCall) SendDelta(block, "input_json_delta", "partial_json", delta);
  }

  void OnBlockEnd(const OutputBlock& block) override {
    if (block.kind == Kind::kReasoning) {
      SendDelta(block, "signature_delta", "signature", kThinkingSignature);
    }
    Emit({{"type", "content_block_stop"}, {"index", block.index}});
  }

  void OnEnd() override {
    Json event = {{"type", "message_delta"}, {"delta", Ending()}, {"usage", FinalUsage()}};
    AddOwnMembers(event);
    Emit(event);
    Emit({{"type", "message_stop"}});
  }

  void OnFailure(const absl::Status& error) override {
    Emit(AnthropicErrorBody(HttpStatusOf(error), error));
  }

  void SendDelta(const OutputBlock& block, const char* type, const char* name,
                 std::string_view text) {
    Json event = {{"type", "content_block_delta"}, {"index", block.index}};
    event["delta"] = {{"type", type}, {name, text}};
    Emit(event);
  }

  // A block without a call's input and without reasoning's signature.
  static Json ContentBlock(const OutputBlock& block) {
    if (block.kind == Kind::kReasoning) return {{"type", "thinking"}, {"thinking", block.text}};
    if (block.kind == Kind::kText) return {{"type", "text"}, {"text", block.text}};
    return {{"type", "tool_use"}, {"id", block.call_id}, {"name", block.name}};
  }

  static absl::Cord WholeBlock(const OutputBlock& block) {
    Json content = ContentBlock(block);
    if (block.kind == Kind::kReasoning) content["signature"] = kThinkingSignature;
    if (block.kind != Kind::kCall) return absl::Cord(ToText(content));
    // The arguments go in as the model wrote them, so that no number is rounded. The input must be
    // an object, so arguments that are none stand beside an empty one.
    const bool is_object = block.text.starts_with('{') && ParseBody(block.text).ok();
    if (!is_object) content["partial_json"] = block.text;
    absl::Cord json = Unclosed(content);
    json.Append(R"(,"input":)");
    json.Append(is_object ? block.text : "{}");
    json.Append("}");
    return json;
  }

  Json MessageHead() const {
    Json message = {{"id", "msg_" + context().id}, {"type", "message"},
                    {"role", "assistant"},         {"model", context().model},
                    {"stop_reason", nullptr},      {"stop_sequence", nullptr}};
    AddOwnMembers(message);
    return message;
  }

  Json Ending() const {
    Json ending = {{"stop_reason", "end_turn"}, {"stop_sequence", nullptr}};
    if (outcome().finish_reason() == v1::FINISH_REASON_LENGTH) {
      ending["stop_reason"] = "max_tokens";
    } else if (outcome().finish_reason() == v1::FINISH_REASON_TOOL_CALLS) {
      ending["stop_reason"] = "tool_use";
    } else if (outcome().has_stop_string()) {
      ending["stop_reason"] = "stop_sequence";
      ending["stop_sequence"] = outcome().stop_string();
    }
    return ending;
  }

  // Unlike OpenAI's, Anthropic's input_tokens leaves out the cached ones.
  Json FinalUsage() const {
    const v1::Usage& usage = outcome().usage();
    return {{"input_tokens", usage.prompt_tokens() - usage.cached_tokens()},
            {"cache_read_input_tokens", usage.cached_tokens()},
            {"cache_creation_input_tokens", 0},
            {"output_tokens", usage.completion_tokens()}};
  }
};

}  // namespace

std::unique_ptr<ReplyWriter> NewMessagesWriter(ReplyContext context) {
  return std::make_unique<MessagesWriter>(std::move(context));
}

}  // namespace tandem
