#pragma once

#include <array>
#include <string_view>

namespace tandem {

// The markers around the parts of a reply. Calls come between `answer_close` and `reply_close`.
struct Framing {
  std::string_view lead;  // White space that the model puts before `think_open`.
  std::string_view think_open;
  std::string_view think_close;
  std::string_view answer_open;  // This and the next two are all empty, or none is.
  std::string_view answer_close;
  std::string_view reply_close;
  bool has_channels = false;               // The reply is what a ChannelSplitter reads.
  std::array<std::string_view, 5> tokens;  // The parts of these markers that may be special tokens.
  std::array<std::string_view, 2> end_tokens;  // They end a reply, whatever the config says.
  std::string_view revision;                   // Goes into the fingerprint.

  bool frames_answer() const { return !answer_open.empty(); }
};

inline constexpr Framing kThinkTags = {
    .think_open = "<think>", .think_close = "</think>", .tokens = {"<think>", "</think>"}};

// GLM-4.5 and 4.6 begin a new line for each tag.
inline constexpr Framing kGlm45Framing = {.lead = "\n",
                                          .think_open = "<think>",
                                          .think_close = "</think>",
                                          .tokens = {"<think>", "</think>"},
                                          .revision = "GLM-4.5"};

inline constexpr Framing kKimiK3Framing = {.think_open = "<|open|>think<|sep|>",
                                           .think_close = "<|close|>think<|sep|>",
                                           .answer_open = "<|open|>response<|sep|>",
                                           .answer_close = "<|close|>response<|sep|>",
                                           .reply_close = "<|close|>message<|sep|>",
                                           .tokens = {"<|open|>", "<|close|>", "<|sep|>"}};

inline constexpr Framing kMistralFraming = {.think_open = "[THINK]",
                                            .think_close = "[/THINK]",
                                            .tokens = {"[THINK]", "[/THINK]"},
                                            .revision = "Mistral"};

// After its calls, Gemma 4 goes on to open the first result.
inline constexpr Framing kGemma4Framing = {.think_open = "<|channel>thought",
                                           .think_close = "<channel|>",
                                           .tokens = {"<|channel>", "<channel|>"},
                                           .end_tokens = {"<turn|>", "<|tool_response>"},
                                           .revision = "Gemma 4"};

// gpt-oss.
inline constexpr Framing kHarmonyFraming = {
    .think_open = "<|channel|>analysis<|message|>",
    .think_close = "<|end|>",
    .has_channels = true,
    .tokens = {"<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"},
    .end_tokens = {"<|return|>", "<|call|>"},
    .revision = "Harmony"};

}  // namespace tandem
