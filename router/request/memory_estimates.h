#pragma once

// Upper estimates of the memory that a step will need, so that it can be refused before it begins.
// Each takes time in proportion to its input, and no memory.

#include <cstddef>
#include <string_view>

#include "tandem/v1/inference.pb.h"

namespace tandem {

// To parse JSON, and to copy what it holds once. An empty object takes 25 times its text.
size_t BytesToParseJson(std::string_view text);

// To parse a serialized message. An empty chat message takes 100 times its two bytes.
size_t BytesToParseMessage(std::string_view wire, const google::protobuf::Descriptor& type);

// What a parsed message holds, with the allocator's overhead.
size_t BytesHeldBy(const google::protobuf::Message& message);

// To render a chat with its template.
size_t BytesToRender(const v1::Chat& chat);

// For PreparedPrompt::Make, whose tokenizing stops early.
size_t BytesToPrepare(const v1::GenerateRequest& request);

// To tokenize a text to its end.
size_t BytesToTokenize(size_t text_bytes);

}  // namespace tandem
