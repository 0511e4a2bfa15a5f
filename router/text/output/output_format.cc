#include "router/text/output/output_format.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "router/text/output/history.h"
#include "router/text/output/output_parser.h"

namespace tandem {
namespace {

auto KnownFormats() {
  return std::array{&HermesFormat(),      &Llama3Format(),     &QwenXmlFormat(),
                    &GlmFormat(),         &DeepSeekV3Format(), &DeepSeekV31Format(),
                    &DeepSeekV32Format(), &DeepSeekV4Format(), &KimiK2Format(),
                    &KimiK3Format(),      &MiniMaxM2Format(),  &MistralFormat(),
                    &MistralListFormat(), &Gemma4Format(),     &HarmonyFormat()};
}

Json ProbeTools() {
  return Json::parse(R"([{"type": "function", "function": {
      "name": "tandem_probe", "description": "A probe.", "parameters": {
          "type": "object", "required": ["word"],
          "properties": {"word": {"type": "string", "description": "A word."}}}}}])");
}

// The prompt of a question and the assistant's `reply`, or nothing if the template refuses it.
std::string RenderExchange(const ChatTemplate& chat_template, const Json& reply,
                           const ToolFormat* format) {
  Json messages = Json::array({{{"role", "user"}, {"content", "Question"}}, reply});
  if (format) format->PrepareHistory(messages);
  const Json tools = ProbeTools();
  const Json arguments = {{"add_generation_prompt", false}};
  const absl::StatusOr<MarkedText> prompt =
      chat_template.Render({.messages = &messages, .tools = &tools, .arguments = &arguments});
  return prompt.ok() ? prompt->text : "";
}

// Whether `turn` begins with exactly `call`. The template's end of turn follows it.
bool ReadsBack(const ToolFormat& format, const Framing& framing, std::string_view turn,
               const Json& call) {
  const Tool tool{.name = call["name"]};
  const OutputPlan plan = {
      .reasoning = framing.has_channels ? Reasoning::kPossible : Reasoning::kNone,
      .calls = &format,
      .tools = {tool},
      .single_call = true,
      .framing = &framing};
  OutputParser parser(plan, /*call_id_seed=*/0);
  const OutputPiece read = parser.Add(turn);
  return read.text.empty() && parser.has_whole_calls() &&
         Json::parse(read.calls.front().arguments) == call["arguments"];
}

// `answering` is the rendered exchange whose reply is plain text, with no call.
const ToolFormat* DetectCalls(const ChatTemplate& chat_template, const Framing& framing,
                              std::string_view answering) {
  const Json call = {{"name", "tandem_probe"}, {"arguments", {{"word", "value"}}}};
  const Json entry = {{"id", "probe0001"}, {"type", "function"}, {"function", call}};
  const Json reply = {{"role", "assistant"}, {"content", ""}, {"tool_calls", Json::array({entry})}};
  for (const ToolFormat* format : KnownFormats()) {
    const std::string calling = RenderExchange(chat_template, reply, format);
    // What the model itself would write begins where the two differ.
    const std::string_view turn(std::ranges::mismatch(calling, answering).in1, calling.end());
    if (ReadsBack(*format, framing, turn, call)) return format;
  }
  return nullptr;
}

// The format of the calls that the model is to write, if it can be given tools.
const ToolFormat* ChooseCalls(const ChatTemplate& chat_template, const Framing& framing,
                              std::string_view answering) {
  if (answering.empty()) return nullptr;
  if (!absl::StrContains(answering, "tandem_probe")) return &GeneralFormat();
  const ToolFormat* own = DetectCalls(chat_template, framing, answering);
  // The two differ only in white space, which their parsers skip.
  if (own == &GlmFormat() && &framing == &kGlm45Framing) return &Glm45Format();
  if (own) return own;
  const bool asks_for_hermes = absl::StrContains(answering, "<tool_call>\n{\"name\": ");
  return asks_for_hermes ? &SmolLm3Format() : &GeneralFormat();
}

const Framing& ChooseFraming(std::string_view source, std::string_view answering) {
  const auto precedes_answer = [&](std::string_view marker) {
    return absl::StrContains(answering, absl::StrCat(marker, "Answer"));
  };
  if (precedes_answer(kKimiK3Framing.answer_open)) return kKimiK3Framing;
  if (precedes_answer(kHarmonyFinal)) return kHarmonyFraming;
  if (precedes_answer("<|assistant|>\n<think></think>\n")) return kGlm45Framing;
  for (const Framing* framing : {&kGemma4Framing, &kMistralFraming}) {
    if (absl::StrContains(source, framing->think_close)) return *framing;
  }
  return kThinkTags;
}

// Whether the template shows a reply's reasoning as a part of its content, and not otherwise.
bool NeedsThinkingParts(const ChatTemplate& chat_template) {
  Json replies = Json::array(
      {{{"role", "assistant"}, {"content", "Answer"}, {"reasoning_content", "tandem_thought"}}});
  const auto is_shown = [&] {
    return absl::StrContains(RenderExchange(chat_template, replies[0], nullptr), "tandem_thought");
  };
  if (is_shown()) return false;
  UseThinkingParts(replies);
  return is_shown();
}

}  // namespace

OutputFormat DetectOutputFormat(const ChatTemplate& chat_template) {
  const auto mentions = [&](std::string_view text) {
    return absl::StrContains(chat_template.source(), text);
  };
  const std::string answering =
      RenderExchange(chat_template, {{"role", "assistant"}, {"content", "Answer"}}, nullptr);
  const Framing& framing = ChooseFraming(chat_template.source(), answering);
  // Phi-4-mini-reasoning writes <think>, of which its template has no sign but its own name.
  const bool reasoning = &framing != &kThinkTags || mentions(framing.think_open) ||
                         mentions(framing.think_close) || mentions("Phi, an AI math expert");
  const bool developer_role = mentions("'developer'") || mentions("\"developer\"");
  const Json tools = ProbeTools();
  return {.calls = ChooseCalls(chat_template, framing, answering),
          .reasoning = reasoning,
          .developer_role = developer_role,
          .tool_choice_variable = mentions("tool_choice"),
          .thinking_parts = &framing == &kMistralFraming && NeedsThinkingParts(chat_template),
          .framing = &framing,
          .rules = ProbeMessageRules(chat_template, nullptr, developer_role),
          .rules_with_tools = ProbeMessageRules(chat_template, &tools, developer_role)};
}

const Json* PrepareMessages(const OutputFormat& format, const Json* tools, ExpectedReply expected,
                            Json& messages) {
  if (format.is_general()) {
    WriteToolsAsText(tools, expected, messages);
    tools = nullptr;
  }
  FitMessages(tools ? format.rules_with_tools : format.rules, messages);
  if (format.calls) format.calls->PrepareHistory(messages);
  if (format.thinking_parts) UseThinkingParts(messages);
  return tools;
}

absl::Status CheckToolsAreUsable(const ChatTemplate& chat_template, const OutputFormat& format,
                                 ChatInput input, std::string_view prompt) {
  const Json other_tools = ProbeTools();
  input.tools = &other_tools;
  const absl::StatusOr<MarkedText> other = chat_template.Render(input);
  if (other.ok() && other->text == prompt) {
    return absl::InvalidArgumentError(
        "tools_json is set, but the model's chat template ignores tools in this request; leave "
        "them out, or serve a template that shows them (see --chat-template)");
  }
  if (format.calls) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "tools_json is set, but the model's chat template writes tool calls in none of the "
      "supported formats (",
      absl::StrJoin(KnownFormats(), ", ",
                    [](std::string* out, const ToolFormat* known) { out->append(known->name()); }),
      "); leave the tools out, or see --chat-template"));
}

absl::Status CheckCallsAreShown(const ChatTemplate& chat_template, ChatInput input,
                                std::string_view prompt) {
  const auto has_calls = [](const Json& message) { return message.contains("tool_calls"); };
  if (std::none_of(input.messages->begin(), input.messages->end(), has_calls)) {
    return absl::OkStatus();
  }
  Json without_calls = *input.messages;
  for (Json& message : without_calls) message.erase("tool_calls");
  input.messages = &without_calls;
  const absl::StatusOr<MarkedText> other = chat_template.Render(input);
  if (!other.ok() || other->text != prompt) return absl::OkStatus();
  return absl::InvalidArgumentError(
      "messages has tool_calls, which the model's chat template ignores in this request; leave "
      "them out, or see --chat-template");
}

Reasoning ReasoningAfterPrompt(const OutputFormat& format, std::string_view prompt) {
  const Framing& framing = *format.framing;
  if (framing.has_channels) return Reasoning::kPossible;
  prompt = absl::StripTrailingAsciiWhitespace(prompt);
  if (!format.reasoning || prompt.ends_with(framing.think_close)) return Reasoning::kNone;
  if (prompt.ends_with(framing.think_open)) return Reasoning::kOpened;
  return framing.frames_answer() ? Reasoning::kNone : Reasoning::kPossible;
}

Reasoning ReasoningAfterPrefill(const OutputFormat& format, std::string_view prompt,
                                std::string_view content) {
  const Framing& framing = *format.framing;
  if (framing.frames_answer() || framing.has_channels) return Reasoning::kNone;
  content = absl::StripAsciiWhitespace(content);
  if (content.empty() || content == framing.think_open) return ReasoningAfterPrompt(format, prompt);
  return format.reasoning && content.starts_with(framing.think_open) &&
                 !absl::StrContains(content, framing.think_close)
             ? Reasoning::kContinued
             : Reasoning::kNone;
}

}  // namespace tandem
