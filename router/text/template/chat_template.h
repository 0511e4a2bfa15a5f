#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "proto/runtime/files.h"
#include "router/text/marked_text.h"

namespace tandem {

// Every string in here, keys included, is marked in the prompt as the request's own text, in which
// no special token is recognised. The one exception is a message's role if it matches [A-Za-z_]+,
// since templates build special tokens from roles.
struct ChatInput {
  const Json* messages = nullptr;  // An array, in the shape that OpenAI and transformers use.
  const Json* tools = nullptr;     // An array, if any.
  // An object of further template variables, such as enable_thinking or add_generation_prompt.
  // One that would replace the messages, the tools or a special token is refused.
  const Json* arguments = nullptr;
  bool continue_final_message = false;
  int64_t unix_time = 0;  // What strftime_now shows, in UTC.
};

// A model's Jinja chat template, rendered as Hugging Face transformers renders it. Thread-safe.
// The template is untrusted: budget.h has its limits, within which a call needs 2 MiB of stack.
class ChatTemplate {
 public:
  // Reads `override_file` unless it is empty, and otherwise the folder's chat_template.jinja,
  // chat_template.json or tokenizer_config.json. Of several named templates, "tool_use" serves
  // requests with tools and "default" the rest. built_in_formats.h fills some families' gaps.
  // NotFound means that the model has no template.
  static absl::StatusOr<std::unique_ptr<ChatTemplate>> Load(
      const std::filesystem::path& model_folder, const std::filesystem::path& override_file);

  ~ChatTemplate();

  // add_generation_prompt is true unless the final message is continued. A bad request or template
  // is InvalidArgument, and that of raise_exception carries the template's message.
  absl::StatusOr<MarkedText> Render(const ChatInput& input) const;

  // The source of the default template.
  std::string_view source() const;

 private:
  struct Contents;

  explicit ChatTemplate(std::unique_ptr<const Contents> contents);

  std::unique_ptr<const Contents> contents_;
};

}  // namespace tandem
