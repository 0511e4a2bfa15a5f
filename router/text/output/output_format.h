#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "router/text/output/framing.h"
#include "router/text/output/general_tools.h"
#include "router/text/output/message_rules.h"
#include "router/text/output/tool_format.h"
#include "router/text/output/tools.h"
#include "router/text/template/chat_template.h"

namespace tandem {

// What a chat template tells of its model's output, and of the messages that it takes.
struct OutputFormat {
  const ToolFormat* calls = nullptr;  // Null if the template fails when it is given tools.
  bool reasoning = false;             // Whether the model may reason.
  bool developer_role = false;        // Whether the template knows the role "developer".
  bool tool_choice_variable = false;  // Whether the template reads `tool_choice`.
  bool thinking_parts = false;        // Whether it takes reasoning only as a part of the content.
  const Framing* framing = &kThinkTags;
  MessageRules rules;
  MessageRules rules_with_tools;  // For a template that is given tools.

  // Whether the router introduces the tools itself, and the template sees none.
  bool is_general() const { return calls == &GeneralFormat(); }
};

// Has the template write a call, and picks the format whose parser reads it back. Markers alone
// would mislead: several families put something other than JSON inside <tool_call>. A template
// that ignores tools, or whose calls no parser reads, gets the general format.
OutputFormat DetectOutputFormat(const ChatTemplate& chat_template);

// Rewrites `messages` as the template needs them. `tools` are those that are offered, or null.
// Returns the tools that the template is to be given, or null.
const Json* PrepareMessages(const OutputFormat& format, const Json* tools, ExpectedReply expected,
                            Json& messages);

// Fails unless `prompt`, which `input` rendered to, depends on the tools and calls can be read.
absl::Status CheckToolsAreUsable(const ChatTemplate& chat_template, const OutputFormat& format,
                                 ChatInput input, std::string_view prompt);

// Fails if the messages have tool calls on which `prompt`, which `input` rendered to, does not
// depend.
absl::Status CheckCallsAreShown(const ChatTemplate& chat_template, ChatInput input,
                                std::string_view prompt);

// Where an output begins.
enum class Reasoning {
  kNone,       // In the answer.
  kPossible,   // The model may open its reasoning first.
  kOpened,     // At the start of the reasoning, which the prompt opened.
  kContinued,  // Somewhere in the reasoning.
};

// For a prompt that ends with the template's opening of a new turn.
Reasoning ReasoningAfterPrompt(const OutputFormat& format, std::string_view prompt);

// For a prompt that ends with `content`, the final message, which the model is to continue.
Reasoning ReasoningAfterPrefill(const OutputFormat& format, std::string_view prompt,
                                std::string_view content);

// How one request's output is constrained and read. The default leaves it plain text.
struct OutputPlan {
  Reasoning reasoning = Reasoning::kNone;
  const ToolFormat* calls = nullptr;  // Null if no tool may be called.
  std::vector<Tool> tools;            // Those that may be called.
  bool call_required = false;
  bool single_call = false;
  bool constrained = false;  // The request has a constraint of its own.
  bool raw = false;          // Reasoning and calls stay in the text.
  const Framing* framing = &kThinkTags;
};

}  // namespace tandem
