#include "router/api/http/request_reader.h"

#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "router/api/http/json_field.h"

namespace tandem {
namespace {

constexpr int kMaxChoicesPerPrompt = 128;
// Over all prompts. Each choice is a generation with its own copy of the request.
constexpr size_t kMaxChoices = 2048;
constexpr size_t kMaxBytesOfChoices = size_t{256} << 20;
constexpr uint32_t kDefaultCompletionTokens = 16;  // OpenAI's, for /v1/completions.
constexpr char kAnyObjectSchema[] = R"({"type":"object","additionalProperties":true})";

// The entries that do not depend on the request.
FieldNames UsualFieldNames(Endpoint endpoint) {
  const bool chat = endpoint == Endpoint::kChat;
  FieldNames names = {{"prompt", chat ? "messages" : "prompt"},
                      {"tokens.ids", "prompt"},
                      {"mirostat.tau", "mirostat_tau"},
                      {"mirostat.eta", "mirostat_eta"},
                      {"stop_strings", "stop"},
                      {"stop_tokens", "stop_token_ids"},
                      {"logprobs.top", chat ? "top_logprobs" : "logprobs"},
                      {"template_args_json", "chat_template_kwargs"},
                      {"tools_json", "tools"},
                      {"tool_choice.mode", "tool_choice"},
                      {"tool_choice.name", "tool_choice.function.name"},
                      {"arguments_json", "function.arguments"}};

  for (const char* name : {"model",
                           "messages",
                           "tools",
                           "tool_choice",
                           "continue_final_message",
                           "unix_time",
                           "temperature",
                           "top_k",
                           "top_p",
                           "min_p",
                           "seed",
                           "repeat_penalty",
                           "repeat_last_n",
                           "frequency_penalty",
                           "presence_penalty",
                           "logit_bias",
                           "mirostat",
                           "max_tokens",
                           "json_schema",
                           "regex",
                           "grammar",
                           "resume_tokens",
                           "speculate",
                           "fingerprint"}) {
    names[name] = name;
  }
  return names;
}

// Refuses any value but `neutral`, the one that changes nothing.
void Unsupported(const JsonField& field, std::string_view advice, const Json& neutral = nullptr) {
  if (field.present() && field.json() != neutral) {
    field.Fail(absl::StrCat("is not supported; ", advice));
  }
}

void RefuseUnsupported(const JsonField& body) {
  Unsupported(body["suffix"], "write the model's fill-in tokens into the prompt", "");
  Unsupported(body["functions"], "use tools", Json::array());
  Unsupported(body["function_call"], "use tool_choice", "none");
  Unsupported(body["audio"], "the output is text");
  Unsupported(body["modalities"], "the output is text", Json::array({"text"}));
  Unsupported(body["web_search_options"], "offer a search function in tools");
  Unsupported(body["moderation"], "leave it out");
  Unsupported(body["reasoning_effort"], "set the template's own variable in chat_template_kwargs");
  Unsupported(body["verbosity"], "leave it out", "medium");
}

void ReadTokenIds(const JsonField& field, google::protobuf::RepeatedField<uint32_t>& ids) {
  field.ForEachItem([&](const JsonField& id) { ids.Add(id.Uint32().value_or(0)); });
}

void ReadPenalties(const JsonField& body, v1::Sampling& sampling, FieldNames& names) {
  if (const auto value = body["repeat_penalty"].Float()) sampling.set_repeat_penalty(*value);
  if (const JsonField field = body["repetition_penalty"]; const auto value = field.Float()) {
    if (sampling.has_repeat_penalty()) field.Fail("cannot be combined with repeat_penalty");
    sampling.set_repeat_penalty(*value);
    sampling.set_penalize_prompt(true);
    names["repeat_penalty"] = field.path();
  }
  if (const auto value = body["penalize_prompt"].Bool()) sampling.set_penalize_prompt(*value);
  if (const auto value = body["repeat_last_n"].Integer(INT32_MIN, INT32_MAX)) {
    sampling.set_repeat_last_n(*value);
  }
  if (const auto value = body["frequency_penalty"].Float()) sampling.set_frequency_penalty(*value);
  if (const auto value = body["presence_penalty"].Float()) sampling.set_presence_penalty(*value);
  body["logit_bias"].ForEachMember([&](const std::string& key, const JsonField& bias) {
    uint32_t token = 0;
    if (!absl::SimpleAtoi(key, &token)) return bias.Fail("has a key that is not a token id");
    if (const auto value = bias.Float()) (*sampling.mutable_logit_bias())[token] = *value;
  });
}

void ReadSampling(const JsonField& body, v1::Sampling& sampling) {
  if (const auto value = body["temperature"].Float()) sampling.set_temperature(*value);
  if (const auto value = body["top_k"].Integer(-1, UINT32_MAX)) {
    sampling.set_top_k(*value < 0 ? 0 : *value);
  }
  if (const auto value = body["top_p"].Float()) sampling.set_top_p(*value);
  if (const auto value = body["min_p"].Float()) sampling.set_min_p(*value);
  if (const auto value = body["seed"].Bits64()) sampling.set_seed(*value);
  if (const auto value = body["checkpoint_defaults"].Bool()) {
    sampling.set_checkpoint_defaults(*value);
  }
  const JsonField version = body["mirostat"];
  if (!version.present() || version.json() == 0) return;
  if (version.json() != 2) return version.Expected("0 (off) or 2 (Mirostat V2)");
  v1::Mirostat& mirostat = *sampling.mutable_mirostat();
  if (const auto value = body["mirostat_tau"].Float()) mirostat.set_tau(*value);
  if (const auto value = body["mirostat_eta"].Float()) mirostat.set_eta(*value);
}

void ReadStopping(const JsonField& body, v1::Stopping& stopping, FieldNames& names) {
  for (const char* name : {"max_tokens", "max_completion_tokens"}) {
    if (const auto value = body[name].Uint32()) {
      stopping.set_max_tokens(*value);
      names["max_tokens"] = name;
    }
  }
  const auto add_stop = [&](const JsonField& stop) {
    if (auto text = stop.String()) stopping.add_stop_strings(*std::move(text));
  };
  if (const JsonField stop = body["stop"]; stop.present() && stop.json().is_array()) {
    stop.ForEachItem(add_stop);
  } else {
    add_stop(stop);
  }
  ReadTokenIds(body["stop_token_ids"], *stopping.mutable_stop_tokens());
  stopping.set_ignore_eos(body["ignore_eos"].Bool().value_or(false));
}

// The schema that `format` asks for, unless it is plain text.
std::optional<std::string> ReadResponseFormat(const JsonField& format) {
  if (!format.present()) return std::nullopt;
  const JsonField type = format["type"].Required();
  const std::optional<std::string> name = type.String();
  if (name == "json_schema") return format["json_schema"]["schema"].Required().ObjectText();
  if (name == "json_object") return format["schema"].ObjectText().value_or(kAnyObjectSchema);
  if (name != "text") type.Expected("text, json_object or json_schema");
  return std::nullopt;
}

void ReadConstraint(const JsonField& body, v1::GenerateRequest& request, FieldNames& names) {
  const auto claim = [&](const JsonField& field) -> v1::Constraint& {
    const auto [first, is_first] = names.try_emplace("constraint", field.path());
    if (!is_first) field.Fail(absl::StrCat("cannot be combined with ", first->second));
    return *request.mutable_constraint();
  };
  if (const JsonField field = body["response_format"]; auto schema = ReadResponseFormat(field)) {
    claim(field).set_json_schema(*std::move(schema));
    names["json_schema"] = field.path();
  }
  if (const JsonField field = body["json_schema"]; auto schema = field.ObjectText()) {
    claim(field).set_json_schema(*std::move(schema));
  }
  if (const JsonField field = body["regex"]; auto regex = field.String()) {
    claim(field).set_regex(*std::move(regex));
  }
  // llama.cpp's clients send an empty grammar for none.
  const JsonField field = body["grammar"];
  if (auto grammar = field.String(); grammar && !grammar->empty()) {
    claim(field).set_grammar(*std::move(grammar));
  }
}

std::string ReadContent(const JsonField& content) {
  if (!content.present() || !content.json().is_array()) return content.String().value_or("");
  std::string text;
  const char* separator = "";
  content.ForEachItem([&](const JsonField& part) {
    const JsonField type = part["type"].Required();
    if (type.String() != "text") return type.Expected("text, the only kind of content supported");
    absl::StrAppend(&text, std::exchange(separator, "\n"),
                    part["text"].Required().String().value_or(""));
  });
  return text;
}

// The "function" member of a tool call or a tool choice.
JsonField FunctionOf(const JsonField& holder) {
  const JsonField type = holder["type"];
  if (type.String() != "function") type.Expected("function");
  return holder["function"].Required();
}

void ReadToolCall(const JsonField& field, v1::ToolCall& call) {
  const JsonField function = FunctionOf(field);
  call.set_id(field["id"].String().value_or(""));
  call.set_name(function["name"].Required().String().value_or(""));
  const JsonField arguments = function["arguments"];
  const bool is_object = arguments.present() && arguments.json().is_object();
  call.set_arguments_json((is_object ? arguments.ObjectText() : arguments.String()).value_or("{}"));
}

void ReadMessage(const JsonField& field, v1::Message& message) {
  const JsonField role = field["role"].Required();
  const std::string name = role.String().value_or("");
  if (name != "system" && name != "developer" && name != "user" && name != "assistant" &&
      name != "tool") {
    role.Expected("system, developer, user, assistant or tool");
  }
  message.set_role(name);
  const JsonField content = field["content"];
  message.set_content(ReadContent(name == "assistant" ? content : content.Required()));
  message.set_reasoning(field["reasoning_content"].String().value_or(""));
  message.set_name(field["name"].String().value_or(""));
  message.set_tool_call_id(field["tool_call_id"].String().value_or(""));
  field["tool_calls"].ForEachItem([&](const JsonField& item) {
    v1::ToolCall& call = *message.add_tool_calls();
    call.set_index(message.tool_calls_size() - 1);
    ReadToolCall(item, call);
  });
  Unsupported(field["function_call"], "use tool_calls");
  Unsupported(field["audio"], "the input is text");
}

void ReadTools(const JsonField& body, v1::Chat& chat) {
  if (const JsonField tools = body["tools"]; tools.present()) {
    if (!tools.json().is_array()) return tools.Expected("an array");
    if (!tools.json().empty()) chat.set_tools_json(ToText(tools.json()));
  }
  const bool has_tools = !chat.tools_json().empty();
  if (body["parallel_tool_calls"].Bool() == false && has_tools) {
    chat.mutable_tool_choice()->set_single_call(true);
  }
  const JsonField choice = body["tool_choice"];
  if (!choice.present() || choice.json() == "auto") return;
  if (choice.json() == "none") {
    if (has_tools) chat.mutable_tool_choice()->set_mode(v1::TOOL_MODE_NONE);
    return;
  }
  chat.mutable_tool_choice()->set_mode(v1::TOOL_MODE_REQUIRED);
  if (choice.json().is_object()) {
    const JsonField name = FunctionOf(choice)["name"].Required();
    chat.mutable_tool_choice()->set_name(name.String().value_or(""));
    if (chat.tool_choice().name().empty()) name.Expected("the name of one of the tools");
  } else if (choice.json() != "required") {
    choice.Expected("none, auto, required or an object that names a function");
  }
}

void ReadChat(const JsonField& body, int64_t now, v1::GenerateRequest& request) {
  v1::Chat& chat = *request.mutable_chat();
  body["messages"].Required().ForEachItem(
      [&](const JsonField& message) { ReadMessage(message, *chat.add_messages()); });
  chat.set_template_args_json(body["chat_template_kwargs"].ObjectText().value_or(""));
  chat.set_continue_final_message(body["continue_final_message"].Bool().value_or(false));
  chat.set_unix_time(body["unix_time"].Integer(INT64_MIN, INT64_MAX).value_or(now));
  ReadTools(body, chat);

  const JsonField top = body["top_logprobs"];
  const uint32_t alternatives = top.Uint32().value_or(0);
  if (body["logprobs"].Bool().value_or(false)) {
    request.mutable_logprobs()->set_top(alternatives);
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
  const bool is_batch = field.present() && field.json().is_array() && !field.json().empty() &&
                        !field.json().front().is_number();
  if (!is_batch) {
    add(field);
  } else if (field.json().size() > kMaxChoices) {
    field.Fail(absl::StrCat("has ", field.json().size(), " prompts; the limit is ", kMaxChoices));
  } else {
    field.ForEachItem(add);
  }
  return prompts;
}

ReplyOptions ReadReplyOptions(Endpoint endpoint, const JsonField& body) {
  ReplyOptions reply{.endpoint = endpoint};
  reply.choices_per_prompt = body["n"].Integer(1, kMaxChoicesPerPrompt).value_or(1);
  if (const JsonField best_of = body["best_of"]; best_of.Uint32() != 1U) {
    Unsupported(best_of, "ask for n choices with logprobs and rank them", reply.choices_per_prompt);
  }
  reply.stream = body["stream"].Bool().value_or(false);
  reply.stream_usage = body["stream_options"]["include_usage"].Bool().value_or(false);
  reply.echo = endpoint == Endpoint::kCompletions && body["echo"].Bool().value_or(false);
  reply.token_ids = body["return_token_ids"].Bool().value_or(false);
  return reply;
}

// Checks what `request` would come to once each prompt and choice has a copy of `shared`.
absl::Status CheckChoices(const CompletionRequest& request, const v1::GenerateRequest& shared) {
  const size_t per_prompt = request.reply.choices_per_prompt;
  const size_t choices = request.prompts.size() * per_prompt;
  size_t bytes = choices * shared.SpaceUsedLong();
  for (const v1::GenerateRequest& prompt : request.prompts) {
    bytes += per_prompt * prompt.SpaceUsedLong();
  }
  if (choices > kMaxChoices || bytes > kMaxBytesOfChoices) {
    return FieldError("n", absl::StrCat("and the prompts make ", choices, " choices of ", bytes,
                                        " bytes in all; the limits are ", kMaxChoices, " and ",
                                        kMaxBytesOfChoices, ", so split the request"));
  }
  if (!shared.resume_tokens().empty() && (choices > 1 || request.reply.echo)) {
    return FieldError("resume_tokens", "needs one prompt, n of 1 and no echo");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<CompletionRequest> ReadCompletionRequest(Endpoint endpoint, std::string_view body,
                                                        int64_t now, uint64_t random_seed) {
  ASSIGN_OR_RETURN(const Json json, ParseBody(body));
  absl::Status error;
  const JsonField root(json, error);
  CompletionRequest request{.reply = ReadReplyOptions(endpoint, root),
                            .field_names = UsualFieldNames(endpoint)};
  v1::GenerateRequest shared;
  if (endpoint == Endpoint::kChat) {
    ReadChat(root, now, request.prompts.emplace_back());
    request.reply.logprobs = request.prompts.front().has_logprobs();
  } else {
    request.prompts = ReadPrompts(root["prompt"].Required());
    shared.mutable_stopping()->set_max_tokens(kDefaultCompletionTokens);
    if (const auto top = root["logprobs"].Uint32()) {
      shared.mutable_logprobs()->set_top(*top);
      shared.mutable_logprobs()->set_prompt(request.reply.echo);
      request.reply.logprobs = true;
    }
  }
  RefuseUnsupported(root);
  shared.set_model(root["model"].String().value_or(""));
  ReadSampling(root, *shared.mutable_sampling());
  ReadPenalties(root, *shared.mutable_sampling(), request.field_names);
  ReadStopping(root, *shared.mutable_stopping(), request.field_names);
  ReadConstraint(root, shared, request.field_names);
  ReadTokenIds(root["resume_tokens"], *shared.mutable_resume_tokens());
  if (const auto value = root["speculate"].Bool()) shared.set_speculate(*value);
  shared.set_fingerprint(root["fingerprint"].String().value_or(""));
  RETURN_IF_ERROR(error);
  RETURN_IF_ERROR(CheckChoices(request, shared));

  if (!shared.sampling().has_seed()) shared.mutable_sampling()->set_seed(random_seed);
  request.reply.seed = shared.sampling().seed();
  request.reply.created = now;
  for (v1::GenerateRequest& prompt : request.prompts) prompt.MergeFrom(shared);
  return request;
}

}  // namespace tandem
