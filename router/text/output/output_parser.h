#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "proto/sampling/token.h"
#include "router/text/output/channel_splitter.h"
#include "router/text/output/marker_finder.h"
#include "router/text/output/output_format.h"
#include "router/text/output/reasoning_calls.h"
#include "router/text/output/tool_format.h"
#include "router/text/tokenizer/stop_matcher.h"

namespace tandem {

// What the ids of a completion's calls are made from, so that the same request gives the same ids.
uint64_t CallIdSeed(uint64_t seed, uint32_t choice, std::span<const TokenId> prompt);

// Splits one completion's text into reasoning, answer and tool calls as it comes. Time is linear,
// and the joined pieces do not depend on how the text was cut. Whole characters stay whole.
class OutputParser {
 public:
  // `stops` see the answer with its calls as the model wrote them, but not the reasoning. If the
  // plan is raw, they see everything. A match finishes the text.
  OutputParser(const OutputPlan& plan, uint64_t call_id_seed, StopMatcher stops = StopMatcher());

  StopMatcher& stops() { return stops_; }

  OutputPiece Add(std::string_view text);

  // Adds the last of the text, and releases what was held back.
  OutputPiece Finish(std::string_view text = "");

  // Whether there were calls, and the arguments of each are a whole JSON object.
  bool has_whole_calls() const {
    return called_in_reasoning_ || (calls_ && calls_->has_whole_calls());
  }

  // Whether the one call that was allowed has ended, so that the completion should end too.
  bool done() const { return calls_ && calls_->done(); }

 private:
  enum class State { kStart, kReasoningStart, kReasoning, kAnswerStart, kAnswer };

  OutputPiece Parse(std::string_view text, bool at_end);
  void SplitChannels(std::string_view text, bool at_end, OutputPiece& out);
  // Returns false if the state changed and the new one must take `c`.
  bool TakeBeforeAnswer(char c, OutputPiece& out);
  void TakeReasoning(char c, OutputPiece& out);
  void AddAnswer(std::string_view text, OutputPiece& out);
  void FinishAnswer(OutputPiece& out);
  void FindCalls(std::string_view text, OutputPiece& out);

  const ToolFormat* format_;           // Null without tools.
  std::unique_ptr<CallParser> calls_;  // Likewise.
  ReasoningCalls reasoning_calls_;     // They count if the answer has no calls of its own.
  bool called_in_reasoning_ = false;
  bool raw_;
  uint64_t call_id_seed_;
  const Framing* framing_;
  std::optional<ChannelSplitter> channels_;  // With it, the state is always kAnswer.
  MarkerFinder reasoning_end_;
  MarkerFinder answer_frame_;
  StopMatcher stops_;

  State state_;
  std::string held_;  // Space, then `matched_` bytes of the reasoning's opening.
  size_t matched_ = 0;
};

}  // namespace tandem
