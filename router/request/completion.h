#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "router/request/output_check.h"
#include "router/text/output/output_parser.h"
#include "router/text/output/special_markers.h"
#include "router/text/tokenizer/detokenizer.h"
#include "router/text/tokenizer/stop_matcher.h"
#include "tandem/v1/inference.pb.h"

namespace tandem {

// Turns an output's tokens into text, reasoning and tool calls, and decides where it ends. What it
// releases is a function of the tokens so far, so replaying them restores it.
class Completion {
 public:
  struct Options {
    bool starts_text = false;   // The output begins a text (see Detokenizer).
    bool keep_special = false;  // Special tokens count as their text.
    std::shared_ptr<const StopTable> stops;
    bool keep_stop = false;   // The stop string or end token that ends the output is in the text.
    uint32_t min_tokens = 0;  // Until the output is longer than this, stop strings are plain text.
    std::vector<TokenId> end_tokens;
    uint64_t call_id_seed = 0;
  };

  // Reasons to end that lie outside the text.
  struct Limits {
    bool grammar_complete = false;
    bool length_reached = false;
  };

  // `tokenizer` must outlive this.
  Completion(const Tokenizer& tokenizer, const OutputPlan& plan, Options options);

  const std::vector<TokenId>& end_tokens() const { return options_.end_tokens; }
  const SpecialMarkers& markers() const { return markers_; }

  // Call this before the first token.
  void CheckAtEnd(OutputCheck check) { check_ = std::move(check); }

  // Gives `response` what the token releases and, if the output ends with it, the reason. Reasons
  // rank: stop string, grammar or single call complete, end token, length. All but the last become
  // TOOL_CALLS if there were calls and each is whole. If the output ends and breaks a strict
  // schema, this fails and gives no reason.
  absl::Status Add(TokenId token, Limits limits, v1::GenerateResponse& response);

 private:
  void AnswerWithLoneReasoning(bool is_end, OutputPiece& piece);

  const Tokenizer* tokenizer_;
  SpecialMarkers markers_;
  Detokenizer detokenizer_;
  OutputParser parser_;
  Options options_;
  std::optional<OutputCheck> check_;
  // The reasoning so far, as long as it may have to serve as the answer.
  std::optional<std::string> lone_reasoning_;
  uint32_t length_ = 0;  // In tokens.
};

}  // namespace tandem
