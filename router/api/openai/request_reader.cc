#include "router/api/openai/request_reader.h"

#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "router/api/openai/constraint_reader.h"
#include "router/api/openai/foreign_fields.h"
#include "router/api/openai/json_field.h"

namespace tandem {
namespace {

constexpr int kMaxChoicesPerPrompt = 128;
constexpr size_t kMaxChoices = 2048;               // Over all prompts.
constexpr uint32_t kDefaultCompletionTokens = 16;  // OpenAI's, for /v1/completions.

// The HTTP names of those of inference.proto's fields that every request spells alike.
FieldNames UsualFieldNames(CompletionKind kind) {
  const bool chat = kind == CompletionKind::kChat;
  FieldNames names = {{"prompt", chat ? "messages" : "prompt"},
                      {"tokens.ids", "prompt"},
                      {"mirostat.tau", "mirostat_tau"},
                      {"mirostat.eta", "mirostat_eta"},
                      {"stop_strings", "stop"},
                      {"stop_tokens", "stop_token_ids"},
                      {"logprobs.top", chat ? "top_logprobs" : "logprobs"},
                      {"template_args_json", "chat_template_kwargs"},
                      {"predictions", "predicted_token_ids"},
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
                           "min_tokens",
                           "bad_words",
                           "allowed_token_ids",
                           "add_generation_prompt",
                           "add_special_tokens",
                           "truncate_prompt_tokens",
                           "allow_other_class",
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
  // To llama.cpp and vLLM, -1 means no seed.
  if (const JsonField seed = body["seed"]; const auto value = seed.Bits64()) {
    if (*value != UINT64_MAX || seed.json().is_number_unsigned()) sampling.set_seed(*value);
  }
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

void ReadTokenRules(const JsonField& body, v1::Sampling& sampling) {
  body["bad_words"].ForEachItem(
      [&](const JsonField& word) { sampling.add_bad_words(word.String().value_or("")); });
  const JsonField allowed = body["allowed_token_ids"];
  ReadTokenIds(allowed, *sampling.mutable_allowed_token_ids());
  if (sampling.allowed_token_ids().empty()) allowed.Expected("a list of at least one token id");
}

void ReadStopping(const JsonField& body, v1::Stopping& stopping, FieldNames& names) {
  for (const char* name : {"max_tokens", "max_completion_tokens"}) {
    if (const auto value = body[name].Uint32()) {
      stopping.set_max_tokens(*value);
      names["max_tokens"] = name;
    }
  }
  // n_predict is llama.cpp's name for max_tokens, and wins over it as it does there. A negative
  // value means until the context is full.
  if (const auto value = body["n_predict"].Integer(-2, UINT32_MAX)) {
    if (*value < 0) {
      stopping.clear_max_tokens();
    } else {
      stopping.set_max_tokens(*value);
    }
    names["max_tokens"] = "n_predict";
  }
  stopping.set_min_tokens(body["min_tokens"].Uint32().value_or(0));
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
  for (const char* name : {"include_stop_str_in_output", "no_stop_trim"}) {
    if (body[name].Bool() == true) stopping.set_include_stop_string(true);
  }
}

void ReadTokenizing(const JsonField& body, v1::GenerateRequest& request) {
  if (const auto value = body["add_special_tokens"].Bool()) request.set_add_special_tokens(*value);
  if (const auto value = body["truncate_prompt_tokens"].Integer(-1, INT32_MAX)) {
    request.set_truncate_prompt_tokens(*value);
  }
  request.set_keep_special_tokens(body["skip_special_tokens"].Bool() == false);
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
  const JsonField role = field["role"].Required();
  const std::string name = role.String().value_or("");
  if (name != "system" && name != "developer" && name != "user" && name != "assistant" &&
      name != "tool") {
    role.Expected("system, developer, user, assistant or tool");
  }
  message.set_role(name);
  const JsonField content = field["content"];
  message.set_content(ReadContent(name == "assistant" ? content : content.Required()));
  message.set_reasoning(ReadReasoning(field));
  message.set_name(field["name"].String().value_or(""));
  message.set_tool_call_id(field["tool_call_id"].String().value_or(""));
  field["tool_calls"].ForEachItem([&](const JsonField& item) {
    v1::ToolCall& call = *message.add_tool_calls();
    call.set_index(message.tool_calls_size() - 1);
    ReadToolCall(item, call);
  });
  Unsupported(field["function_call"], "use tool_calls");
  Unsupported(field["audio"], "the input is text");
  Unsupported(field["tools"], "give them in the body's tools", Json::array());
  Unsupported(field["prefix"], "use continue_final_message", false);
  Unsupported(field["partial"], "use continue_final_message", false);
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

// Some clients put enable_thinking beside chat_template_kwargs.
std::string ReadTemplateArguments(const JsonField& body) {
  const JsonField arguments = body["chat_template_kwargs"];
  const JsonField beside = body["enable_thinking"];
  std::string text = arguments.ObjectText().value_or("");
  const std::optional<bool> thinks = beside.Bool();
  if (!thinks) return text;
  if (const JsonField inside = arguments["enable_thinking"]; inside.present()) {
    if (inside.json() != *thinks) beside.Fail(absl::StrCat("contradicts ", inside.path()));
    return text;
  }
  Json merged = text.empty() ? Json::object() : arguments.json();
  merged["enable_thinking"] = *thinks;
  return ToText(merged);
}

void ReadChat(const JsonField& body, v1::GenerateRequest& request) {
  v1::Chat& chat = *request.mutable_chat();
  body["messages"].Required().ForEachItem(
      [&](const JsonField& message) { ReadMessage(message, *chat.add_messages()); });
  chat.set_template_args_json(ReadTemplateArguments(body));
  chat.set_continue_final_message(body["continue_final_message"].Bool().value_or(false));
  if (const auto value = body["add_generation_prompt"].Bool()) {
    chat.set_add_generation_prompt(*value);
  }
  if (const auto value = body["unix_time"].Integer(INT64_MIN, INT64_MAX))
    chat.set_unix_time(*value);
  Unsupported(body["echo"], "only /v1/completions repeats its prompt", false);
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

ReplyOptions ReadReplyOptions(CompletionKind kind, const JsonField& body) {
  ReplyOptions reply{.kind = kind};
  reply.choices_per_prompt = body["n"].Integer(1, kMaxChoicesPerPrompt).value_or(1);
  if (const JsonField best_of = body["best_of"]; best_of.Uint32() != 1U) {
    Unsupported(best_of, "ask for n choices with logprobs and rank them", reply.choices_per_prompt);
  }
  reply.stream = body["stream"].Bool().value_or(false);
  reply.stream_usage = body["stream_options"]["include_usage"].Bool().value_or(false);
  reply.echo = kind == CompletionKind::kText && body["echo"].Bool().value_or(false);
  reply.token_ids = body["return_token_ids"].Bool().value_or(false);
  return reply;
}

// There is a list of ids for each of the reply's choices, in their order.
void ReadPredictions(const JsonField& field, CompletionRequest& request) {
  const int each = request.reply.choices_per_prompt;
  const size_t choices = request.prompts.size() * each;
  if (field.present() && (!field.json().is_array() || field.json().size() != choices)) {
    return field.Expected(absl::StrCat("a list of ", choices, " lists of token ids, one a choice"));
  }
  size_t choice = 0;
  field.ForEachItem([&](const JsonField& ids) {
    auto& predictions = *request.prompts[choice / each].mutable_predictions();
    ReadTokenIds(ids, *predictions[choice++ % each].mutable_ids());
  });
}

absl::Status CheckChoices(const CompletionRequest& request) {
  const size_t choices = request.prompts.size() * request.reply.choices_per_prompt;
  if (choices > kMaxChoices) {
    return FieldError("n", absl::StrCat("and the prompts make ", choices, " choices; the limit is ",
                                        kMaxChoices, ", so split the request"));
  }
  if (!request.settings.resume_tokens().empty() && (choices > 1 || request.reply.echo)) {
    return FieldError("resume_tokens", "needs one prompt, n of 1 and no echo");
  }
  if (request.settings.has_truncate_prompt_tokens() && request.reply.echo) {
    return FieldError("truncate_prompt_tokens", "cannot be combined with echo");
  }
  return absl::OkStatus();
}

// Gives all choices one seed and one time. A resumed request must bring those that it began with,
// and the router refuses it if one that matters is missing.
void FillDefaults(int64_t now, uint64_t random_seed, CompletionRequest& request) {
  v1::Sampling& sampling = *request.settings.mutable_sampling();
  request.reply.created = now;
  request.reply.seed = sampling.has_seed() ? sampling.seed() : random_seed;
  if (!request.settings.resume_tokens().empty()) return;
  sampling.set_seed(request.reply.seed);
  for (v1::GenerateRequest& prompt : request.prompts) {
    if (prompt.has_chat() && !prompt.chat().has_unix_time())
      prompt.mutable_chat()->set_unix_time(now);
  }
}

}  // namespace

absl::StatusOr<CompletionRequest> ReadCompletionRequest(CompletionKind kind, std::string_view body,
                                                        int64_t now, uint64_t random_seed) {
  ASSIGN_OR_RETURN(const Json json, ParseBody(body));
  absl::Status error;
  const JsonField root(json, error);
  RefuseForeignFields(root);
  RETURN_IF_ERROR(error);
  CompletionRequest request{.reply = ReadReplyOptions(kind, root),
                            .field_names = UsualFieldNames(kind)};
  v1::GenerateRequest& shared = request.settings;
  if (kind == CompletionKind::kChat) {
    ReadChat(root, request.prompts.emplace_back());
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
  shared.set_model(root["model"].String().value_or(""));
  ReadSampling(root, *shared.mutable_sampling());
  ReadPenalties(root, *shared.mutable_sampling(), request.field_names);
  ReadTokenRules(root, *shared.mutable_sampling());
  ReadTokenizing(root, shared);
  ReadStopping(root, *shared.mutable_stopping(), request.field_names);
  ReadConstraint(root, shared, request.field_names);
  ReadTokenIds(root["resume_tokens"], *shared.mutable_resume_tokens());
  ReadPredictions(root["predicted_token_ids"], request);
  if (const auto value = root["speculate"].Bool()) shared.set_speculate(*value);
  shared.set_fingerprint(root["fingerprint"].String().value_or(""));
  shared.set_allow_other_class(root["allow_other_class"].Bool().value_or(false));
  RETURN_IF_ERROR(error);
  RETURN_IF_ERROR(CheckChoices(request));
  FillDefaults(now, random_seed, request);
  return request;
}

}  // namespace tandem
