#pragma once

// The parts of a chat that the dialects read alike.

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "router/api/dialect/field_errors.h"
#include "router/api/dialect/json_field.h"
#include "tandem/v1/inference.pb.h"

namespace tandem {

// A required string that must be one of `choices`. Empty if it is not.
std::string ReadOneOf(const JsonField& field, std::initializer_list<std::string_view> choices);

// The text of one part of a message's content. Any part but text or a refusal is an error.
std::string ReadTextPart(const JsonField& part);

// A string, or text parts, which are joined by newlines.
std::string ReadContent(const JsonField& content);

// Appends `text` to `whole`, on a line of its own.
void AppendLine(std::string_view text, std::string& whole);

// Adds a message to `chat`, and tells `names` which field of the body it comes from.
v1::Message& AddMessage(std::string_view role, const JsonField& source, v1::Chat& chat,
                        FieldNames& names);

// The last message if it has this role, and else a new one.
v1::Message& OpenTurn(std::string_view role, const JsonField& source, v1::Chat& chat,
                      FieldNames& names);

// Adds a call to an earlier turn. `arguments` is an object, or a string that should hold one.
v1::ToolCall& AddToolCall(const JsonField& id, const JsonField& name, const JsonField& arguments,
                          v1::Message& message);

// What a dialect's own fields say about reasoning.
struct Thinking {
  std::optional<bool> enabled;
  std::string effort;  // Empty if not given. "none" turns reasoning off, and any other turns it on.
};

// Reads how the chat is rendered: the template's variables, its time and its last turn. The body's
// chat_template_kwargs, enable_thinking and reasoning_effort win over `thinking`.
void ReadTemplateSettings(const JsonField& body, const Thinking& thinking, v1::Chat& chat);

}  // namespace tandem
