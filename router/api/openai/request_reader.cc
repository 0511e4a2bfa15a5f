#include "router/api/openai/request_reader.h"

#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "router/api/dialect/chat_reader.h"
#include "router/api/dialect/settings_reader.h"
#include "router/api/dialect/tool_offer.h"
#include "router/api/openai/readouts_reader.h"

namespace tandem {
namespace {

constexpr int kMaxChoicesPerPrompt = 128;
constexpr uint32_t kDefaultCompletionTokens = 16;  // OpenAI's, for /v1/completions.
constexpr std::string_view kSamplingParams = "sampling_params";

// The "function" member of a tool call or a tool choice.
JsonField FunctionOf(const JsonField& holder) {
  const JsonField type = holder["type"];
  if (type.String() != "function") type.Expected("function");
  return holder["function"].Required();
}

// DeepSeek's API calls it reasoning_content, and vLLM reasoning. Some clients send both.
std::string ReadReasoning(const JsonField& message) {
  const JsonField other_field = message["reasoning"];
  std::string reasoning = message["reasoning_content"].String().value_or("");
  std::string other = other_field.String().value_or("");
  if (!reasoning.empty() && !other.empty() && reasoning != other) {
    other_field.Fail("differs from reasoning_content; give one of them");
  }
  return reasoning.empty() ? std::move(other) : std::move(reasoning);
}

void ReadMessage(const JsonField& field, v1::Message& message) {
  message.set_role(ReadOneOf(field["role"], {"system", "developer", "user", "assistant", "tool"}));
  const JsonField content = field["content"];
  message.set_content(ReadContent(message.role() == "assistant" ? content : content.Required()));
  AppendLine(field["refusal"].String().value_or(""), *message.mutable_content());
  message.set_reasoning(ReadReasoning(field));
  message.set_name(field["name"].String().value_or(""));
  message.set_tool_call_id(field["tool_call_id"].String().value_or(""));
  field["tool_calls"].ForEachItem([&](const JsonField& call) {
    const JsonField function = FunctionOf(call);
    AddToolCall(call["id"], function["name"], function["arguments"], message);
  });
  field["function_call"].Unsupported("use tool_calls");
  field["audio"].Unsupported("the input is text");
  field["images"].Unsupported("the input is text", Json::array());
  field["tools"].Unsupported("give them in the body's tools", Json::array());
  field["prefix"].Unsupported("use continue_final_message", false);
  field["partial"].Unsupported("use continue_final_message", false);
}

std::string NameOfFunction(const JsonField& holder) {
  return FunctionOf(holder)["name"].Required().String().value_or("");
}

ToolOffer ReadChatTools(const JsonField& body) {
  ToolOffer offer;
  body["tools"].ForEachItem([&](const JsonField& tool) { offer.AddAsItIs(tool); });
  offer.set_single_call(body["parallel_tool_calls"].Bool() == false);
  const JsonField choice = body["tool_choice"];
  if (!choice.present()) return offer;
  if (!choice.json().is_object()) {
    offer.SetMode(ReadOneOf(choice, {"none", "auto", "required"}));
  } else if (choice["type"].String() == "allowed_tools") {
    offer.ReadAllowed(choice["allowed_tools"].Required(), NameOfFunction);
  } else {
    offer.Require(choice["function"]["name"], NameOfFunction(choice));
  }
  return offer;
}

// `settings` is the body, or the member of it that has them.
void ReadChoiceOptions(const JsonField& body, const JsonField& settings, ReplyOptions& reply) {
  reply.choices_per_prompt = settings["n"].Integer(1, kMaxChoicesPerPrompt).value_or(1);
  if (const JsonField best_of = settings["best_of"]; best_of.Uint32() != 1U) {
    best_of.Unsupported("ask for n choices with logprobs and rank them", reply.choices_per_prompt);
  }
  reply.stream_usage = body["stream_options"]["include_usage"].Bool().value_or(false);
}

void ReadChatFields(const JsonField& body, CompletionRequest& request) {
  ReadChoiceOptions(body, body, request.reply);
  v1::GenerateRequest& prompt = request.prompts.emplace_back();
  v1::Chat& chat = *prompt.mutable_chat();
  body["messages"].Required().ForEachItem(
      [&](const JsonField& message) { ReadMessage(message, *chat.add_messages()); });
  ReadTemplateSettings(body, /*thinking=*/{}, chat);
  ReadChatTools(body).MoveTo(chat, request.field_names);

  const JsonField top = body["top_logprobs"];
  const uint32_t alternatives = top.Uint32().value_or(0);
  request.reply.logprobs = body["logprobs"].Bool().value_or(false);
  if (request.reply.logprobs) {
    request.settings.mutable_logprobs()->set_top(alternatives);
  } else if (alternatives > 0) {
    top.Fail("needs logprobs to be true");
  }
}

// Requests that hold a prompt and nothing else.
std::vector<v1::GenerateRequest> ReadPrompts(const JsonField& field) {
  std::vector<v1::GenerateRequest> prompts;
  const auto add = [&](const JsonField& prompt) {
    if (!prompt.present()) return;
    if (prompt.json().is_string()) {
      prompts.emplace_back().set_text(*prompt.String());
    } else if (prompt.json().is_array()) {
      ReadTokenIds(prompt, *prompts.emplace_back().mutable_tokens()->mutable_ids());
    } else {
      prompt.Expected("a string or an array of token ids");
    }
  };
  const bool is_batch =
      field.is_array() && !field.json().empty() && !field.json().front().is_number();
  if (!is_batch) {
    add(field);
  } else if (field.json().size() > kMaxChoices) {
    field.Fail(absl::StrCat("has ", field.json().size(), " prompts; the limit is ", kMaxChoices));
  } else {
    field.ForEachItem(add);
  }
  return prompts;
}

void ReadTextFields(const JsonField& body, CompletionRequest& request) {
  ReadChoiceOptions(body, body, request.reply);
  request.reply.echo = body["echo"].Bool().value_or(false);
  request.prompts = ReadPrompts(body["prompt"].Required());
  request.settings.mutable_stopping()->set_max_tokens(kDefaultCompletionTokens);
  if (const auto top = body["logprobs"].Uint32()) {
    request.settings.mutable_logprobs()->set_top(*top);
    request.settings.mutable_logprobs()->set_prompt(request.reply.echo);
    request.reply.logprobs = true;
  }
  request.field_names["prompt"] = "prompt";
  request.field_names["logprobs.top"] = "logprobs";
}

void ReadTokensFields(const JsonField& body, CompletionRequest& request) {
  const JsonField settings = body[kSamplingParams];
  ReadChoiceOptions(body, settings, request.reply);
  ReadModelAndSalt(body, request.settings);
  request.reply.token_ids = true;
  request.reply.weight_versions = true;
  request.reply.request_id = body["request_id"].String().value_or("");
  body["prompt"].Unsupported("send token_ids");
  body["messages"].Unsupported("send token_ids");
  ReadTokenIds(body["token_ids"].Required(),
               *request.prompts.emplace_back().mutable_tokens()->mutable_ids());
  body["features"].Unsupported("the input is text");
  settings["echo"].Unsupported("use prompt_logprobs", false);
  settings["top_logprobs"].Unsupported("logprobs is their number", 0);
  if (const auto top = settings["logprobs"].Uint32()) {
    request.settings.mutable_logprobs()->set_top(*top);
    request.settings.mutable_logprobs()->set_ranks(true);
    request.reply.logprobs = true;
  }
  request.field_names["prompt"] = "token_ids";
  request.field_names["tokens.ids"] = "token_ids";
  request.field_names["logprobs.top"] = settings["logprobs"].path();
}

// Reads a route's own fields with `read`, and then what trainers ask for. As in vLLM, the server's
// flag for sampling masks does not reach OpenAI's routes.
auto WithReadouts(void (*read)(const JsonField&, CompletionRequest&), TrainerDefaults defaults) {
  defaults.sampling_masks = false;
  return [read, defaults](const JsonField& body, CompletionRequest& request) {
    read(body, request);
    ReadReadouts(body, defaults, request);
  };
}

}  // namespace

absl::StatusOr<CompletionRequest> ReadChatRequest(std::string_view body,
                                                  const RequestDefaults& defaults) {
  static constexpr std::string_view kOwnFields[] = {"reasoning_effort"};
  return ReadCompletionRequest(body, defaults, kOwnFields,
                               WithReadouts(ReadChatFields, defaults.trainer));
}

absl::StatusOr<CompletionRequest> ReadTextRequest(std::string_view body,
                                                  const RequestDefaults& defaults) {
  return ReadCompletionRequest(body, defaults, /*own_fields=*/{},
                               WithReadouts(ReadTextFields, defaults.trainer));
}

absl::StatusOr<CompletionRequest> ReadTokensRequest(std::string_view body,
                                                    const RequestDefaults& defaults) {
  static constexpr std::string_view kOwnFields[] = {
      "cache_salt",    "features",   "messages",         "model",
      "prompt",        "request_id", "return_token_ids", "return_weight_versions",
      kSamplingParams, "stream",     "stream_options",   "token_ids"};
  const auto read = [&](const JsonField& root, CompletionRequest& request) {
    ReadTokensFields(root, request);
    ReadReadouts(root[kSamplingParams], defaults.trainer, request);
  };
  return ReadCompletionRequest(body, defaults, kOwnFields, read, kSamplingParams);
}

}  // namespace tandem
