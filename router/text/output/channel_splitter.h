#pragma once

#include <string>
#include <string_view>

#include "router/text/json_nesting.h"
#include "router/text/output/marker_finder.h"

namespace tandem {

inline constexpr std::string_view kHarmonyStart = "<|start|>";
inline constexpr std::string_view kHarmonyChannel = "<|channel|>";
inline constexpr std::string_view kHarmonyEnd = "<|end|>";
inline constexpr std::string_view kHarmonyRole = "assistant";
inline constexpr std::string_view kHarmonyFinal = "<|channel|>final<|message|>";

// Splits a reply in Harmony, the format of gpt-oss, into reasoning and answer. Such a reply is a
// run of messages, and the prompt ends with the first one's <|start|>assistant:
//
//   <|channel|>analysis<|message|>REASONING<|end|>
//   <|start|>assistant<|channel|>commentary<|message|>TEXT<|end|>
//   <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>JSON
//
// The channel `final` is text too. A message with a recipient is a call, on any channel, and the
// recipient may also come before the channel. It goes to the answer with its header spelled as
// above, which is what HarmonyFormat() reads.
class ChannelSplitter {
 public:
  struct Options {
    bool in_final = false;     // The prompt has opened the final message.
    bool constrained = false;  // A grammar rules that message, so no marker in it ends it.
  };

  explicit ChannelSplitter(Options options)
      : constrained_(options.constrained),
        state_(options.in_final ? State::kFinal : State::kHeader) {}

  // Both append what is now known to be reasoning or answer. A header that is cut off is dropped.
  void Add(char c, std::string& reasoning, std::string& answer);
  void Finish(std::string& reasoning, std::string& answer);

 private:
  enum class State { kHeader, kAnalysis, kCommentary, kFinal, kCall };

  bool MayBeHeader() const;
  void BeginBody(std::string& reasoning, std::string& answer);

  bool constrained_;
  State state_;
  std::string header_;
  MarkerFinder body_end_{{kHarmonyEnd, kHarmonyStart}};
  JsonNesting nesting_;   // Of a call's arguments, whose strings may quote a marker.
  bool is_first_ = true;  // No message has ended yet.
  bool has_reasoning_ = false;
  bool has_text_ = false;
};

}  // namespace tandem
