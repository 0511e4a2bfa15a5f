#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "router/text/output/tool_format.h"
#include "router/text/output/tools.h"
#include "router/text/template/chat_template.h"

namespace tandem {

inline constexpr std::string_view kThinkOpen = "<think>";
inline constexpr std::string_view kThinkClose = "</think>";

// What a chat template tells of its model's output.
struct OutputFormat {
  const ToolFormat* calls = nullptr;  // Null if there are none that we can read.
  bool reasoning = false;             // Between kThinkOpen and kThinkClose.
  bool developer_role = false;        // Whether the template knows that role.
};

// Has the template write a call, and picks the format whose parser reads it back. Markers alone
// would mislead: several families put something other than JSON inside <tool_call>.
OutputFormat DetectOutputFormat(const ChatTemplate& chat_template);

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
  bool raw = false;  // Reasoning and calls stay in the text.
};

}  // namespace tandem
