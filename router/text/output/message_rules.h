#pragma once

#include <string_view>

#include "proto/runtime/files.h"
#include "router/text/template/chat_template.h"

// Clients send conversations that many templates refuse, or show only in part. This finds out what
// a template takes, and rearranges a conversation to fit. Each message has a role, and a string as
// its content.

namespace tandem {

// What a template shows without failing.
struct MessageRules {
  bool system = true;          // A system message at the start.
  bool several_system = true;  // More than one there.
  bool late_system = true;     // One after another role's message.
  bool several_calls = true;   // More than one call in a turn.

  bool operator==(const MessageRules&) const = default;
};

// Renders a sample of each kind, with `tools` unless that is null. With `developer_role`, messages
// of that role must be shown wherever system messages are.
MessageRules ProbeMessageRules(const ChatTemplate& chat_template, const Json* tools,
                               bool developer_role);

// Changes only what `rules` do not allow, and loses no text:
// - The system messages at the start are joined.
// - Other system messages become the user's text where they stand, which keeps the prompt's start,
//   and so its cached prefix, as it was.
// - A turn of several calls becomes a turn for each, followed by that call's result.
void FitMessages(const MessageRules& rules, Json& messages);

// Whether its role is "system" or "developer".
bool IsSystemMessage(const Json& message);

// Adds `text` to the content of `message`, with an empty line between them unless either is empty.
void AppendParagraph(std::string_view text, Json& message);

}  // namespace tandem
