#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

// The Jinja templates in formats/. `model_type` is config.json's. An empty result means none.

namespace tandem {

// For a family that encodes its chats in Python, and so ships no template. The instructions
// that the model was trained on are read from that Python file in `folder`, which is never run.
std::string BuiltInTemplate(std::string_view model_type, const std::filesystem::path& folder);

// For chats with tools, if the `shipped` template writes calls but leaves it to the client to
// describe the tools.
std::string BuiltInToolTemplate(std::string_view model_type, std::string_view shipped);

// For a folder with Mistral's tekken.json, whose version says how chats are written.
absl::StatusOr<std::string> TekkenTemplate(const std::filesystem::path& folder);

// What to put before a `shipped` template that knows enable_thinking by another name, or takes only
// some of OpenAI's values of reasoning_effort. It has no newline.
std::string ThinkingAlias(std::string_view model_type, std::string_view shipped);

}  // namespace tandem
