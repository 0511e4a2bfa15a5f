#include "router/api/openai/responses_writer.h"

#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "router/api/dialect/block_writer.h"
#include "router/api/http/status_code.h"

namespace tandem {
namespace {

// The free text of a custom tool's call. Arguments that do not hold any are given as they are.
std::string CustomInput(const std::string& arguments) {
  const Json object = ParseBody(arguments).value_or(Json::object());
  const auto input = object.find("input");
  return input != object.end() && input->is_string() ? input->get<std::string>() : arguments;
}

// Clients try again after a code that they do not know, so these are all OpenAI's own.
const char* FailureCode(const absl::Status& error) {
  if (IsContextOverflow(error)) return "context_length_exceeded";
  if (absl::IsResourceExhausted(error)) return "rate_limit_exceeded";
  return HttpStatusOf(error) < 500 ? "invalid_prompt" : "server_error";
}

// Each block is one item of the response's output.
class ResponsesWriter final : public BlockWriter {
 public:
  using BlockWriter::BlockWriter;

  absl::Cord TakeWhole() override { return WithSettings(FinishedResponse()); }

 private:
  using Kind = OutputBlock::Kind;

  void OnStart() override {
    SendResponse("created", Response("in_progress"));
    OnKeepAlive();
  }

  void OnKeepAlive() override { SendResponse("in_progress", Response("in_progress")); }

  void OnBlockStart(const OutputBlock& block) override {
    Send("output_item.added",
         {{"output_index", block.index}, {"item", Item(block, /*is_done=*/false)}});
    if (block.kind != Kind::kCall) SendAbout(block, "content_part.added", "part", Part(block));
  }

  void OnBlockDelta(const OutputBlock& block, std::string_view delta) override {
    // A custom tool's input is known only when its arguments are whole.
    if (!IsCustom(block)) SendAbout(block, ContentEvent(block) + ".delta", "delta", delta);
  }

  void OnBlockEnd(const OutputBlock& block) override {
    const std::string content = ContentEvent(block);
    if (IsCustom(block)) {
      const std::string input = CustomInput(block.text);
      SendAbout(block, content + ".delta", "delta", input);
      SendAbout(block, content + ".done", "input", input);
    } else if (block.kind == Kind::kCall) {
      SendAbout(block, content + ".done", "arguments", block.text);
    } else {
      SendAbout(block, content + ".done", "text", block.text);
      SendAbout(block, "content_part.done", "part", Part(block));
    }
    Send("output_item.done",
         {{"output_index", block.index}, {"item", Item(block, /*is_done=*/true)}});
  }

  void OnEnd() override { SendResponse(FinalStatus(), FinishedResponse()); }

  void OnFailure(const absl::Status& error) override {
    Json response = Response("failed");
    response["error"] = {{"code", FailureCode(error)}, {"message", MessageForClient(error)}};
    response["output"] = Output();
    SendResponse("failed", response);
  }

  Json NewEvent(std::string_view type) {
    return {{"type", absl::StrCat("response.", type)}, {"sequence_number", events_sent_++}};
  }

  // The text of a response with the settings that it repeats. Those may be large, so they stay
  // text.
  absl::Cord WithSettings(const Json& response) const {
    absl::Cord members = context().request.reply.repeated_json;
    members.RemovePrefix(1);  // Its opening brace.
    absl::Cord json = Unclosed(response);
    json.Append(",");
    json.Append(std::move(members));
    return json;
  }

  void SendResponse(std::string_view type, const Json& response) {
    const Json event = NewEvent(type);
    absl::Cord json = Unclosed(event);
    json.Append(R"(,"response":)");
    json.Append(WithSettings(response));
    json.Append("}");
    Emit(event["type"].get<std::string>(), std::move(json));
  }

  void Send(std::string_view type, Json members) {
    Json event = NewEvent(type);
    for (auto& [name, value] : members.get_ref<Json::object_t&>()) event[name] = std::move(value);
    Emit(event);
  }

  // Sends an event about the content of a block, which the event's member `name` holds.
  void SendAbout(const OutputBlock& block, std::string_view type, const char* name, Json value) {
    Json members = {{"item_id", ItemId(block)}, {"output_index", block.index}};
    if (block.kind != Kind::kCall) members["content_index"] = 0;
    members[name] = std::move(value);
    if (type.starts_with("output_text")) members["logprobs"] = Json::array();
    Send(type, std::move(members));
  }

  // Null unless the block is a call of a tool that has one.
  const ToolAlias* AliasOf(const OutputBlock& block) const {
    const auto& aliases = context().request.reply.tool_aliases;
    const auto alias = aliases.find(block.name);
    return alias == aliases.end() ? nullptr : &alias->second;
  }

  bool IsCustom(const OutputBlock& block) const {
    const ToolAlias* alias = AliasOf(block);
    return alias != nullptr && alias->is_custom;
  }

  std::string ContentEvent(const OutputBlock& block) const {
    if (block.kind == Kind::kReasoning) return "reasoning_text";
    if (block.kind == Kind::kText) return "output_text";
    return IsCustom(block) ? "custom_tool_call_input" : "function_call_arguments";
  }

  std::string ItemId(const OutputBlock& block) const {
    const char* prefix = block.kind == Kind::kReasoning ? "rs_"
                         : block.kind == Kind::kText    ? "msg_"
                                                        : "fc_";
    return absl::StrCat(prefix, context().id, "_", block.index);
  }

  Json Part(const OutputBlock& block) const {
    Json part = {{"type", ContentEvent(block)}, {"text", block.text}};
    if (block.kind == Kind::kText) part["annotations"] = Json::array();
    return part;
  }

  Json Item(const OutputBlock& block, bool is_done) const {
    Json item = {{"id", ItemId(block)}};
    item["status"] = !is_done ? "in_progress" : block.is_cut ? "incomplete" : "completed";
    if (block.kind == Kind::kCall) {
      AddCall(block, item);
      return item;
    }
    if (block.kind == Kind::kReasoning) {
      item["type"] = "reasoning";
      item["summary"] = Json::array();
    } else {
      item["type"] = "message";
      item["role"] = "assistant";
    }
    item["content"] = is_done ? Json::array({Part(block)}) : Json::array();
    return item;
  }

  void AddCall(const OutputBlock& block, Json& item) const {
    const ToolAlias* alias = AliasOf(block);
    item["type"] = IsCustom(block) ? "custom_tool_call" : "function_call";
    item["call_id"] = block.call_id;
    item["name"] = alias != nullptr ? alias->name : block.name;
    if (alias != nullptr && !alias->name_space.empty()) item["namespace"] = alias->name_space;
    if (IsCustom(block)) {
      item["input"] = CustomInput(block.text);
    } else {
      item["arguments"] = block.text;
    }
  }

  Json Output() const {
    Json output = Json::array();
    for (const OutputBlock& block : blocks()) output.push_back(Item(block, /*is_done=*/true));
    return output;
  }

  bool is_cut() const { return outcome().finish_reason() == v1::FINISH_REASON_LENGTH; }
  const char* FinalStatus() const { return is_cut() ? "incomplete" : "completed"; }

  // The response without any output.
  Json Response(std::string_view status) const {
    Json response = {{"id", "resp_" + context().id},
                     {"object", "response"},
                     {"created_at", context().request.reply.created},
                     {"model", context().model},
                     {"status", status},
                     {"error", nullptr},
                     {"incomplete_details", nullptr},
                     {"output", Json::array()},
                     {"usage", nullptr}};
    AddOwnMembers(response);
    return response;
  }

  Json FinishedResponse() const {
    Json response = Response(FinalStatus());
    if (is_cut()) response["incomplete_details"] = {{"reason", "max_output_tokens"}};
    response["output"] = Output();
    const v1::Usage& counts = outcome().usage();
    Json& usage = response["usage"];
    usage["input_tokens"] = counts.prompt_tokens();
    usage["input_tokens_details"] = {{"cached_tokens", counts.cached_tokens()},
                                     {"cache_write_tokens", 0}};
    usage["output_tokens"] = counts.completion_tokens();
    usage["output_tokens_details"] = {{"reasoning_tokens", reasoning_tokens()}};
    usage["total_tokens"] = counts.prompt_tokens() + counts.completion_tokens();
    return response;
  }

  int events_sent_ = 0;
};

}  // namespace

std::unique_ptr<ReplyWriter> NewResponsesWriter(ReplyContext context) {
  return std::make_unique<ResponsesWriter>(std::move(context));
}

}  // namespace tandem
