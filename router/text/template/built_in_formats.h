#pragma once

#include <filesystem>
#include <string>
#include <string_view>

// The Jinja templates in formats/. `model_type` is config.json's. An empty result means none.

namespace tandem {

// For a family that encodes its chats in Python, and so ships no template. The instructions
// that the model was trained on are read from that Python file in `folder`, which is never run.
std::string BuiltInTemplate(std::string_view model_type, const std::filesystem::path& folder);

// For chats with tools, if the `shipped` template writes calls but leaves it to the client to
// describe the tools.
std::string BuiltInToolTemplate(std::string_view model_type, std::string_view shipped);

// What to put before a `shipped` template that knows enable_thinking by another name.
std::string_view ThinkingAlias(std::string_view model_type, std::string_view shipped);

}  // namespace tandem
