#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "router/text/output/output_format.h"
#include "router/text/output/tool_format.h"

namespace tandem {

// Finds the calls with which a model's reasoning ends. Qwen's models at times write a call before
// </think>, or never write that marker. A call that more reasoning follows was only a thought.
class ReasoningCalls {
 public:
  // Finds none if `plan` has no tools. It leaves alone the calls that a grammar would have to
  // check, since no grammar holds in the reasoning.
  explicit ReasoningCalls(const OutputPlan& plan);

  // Appends to `reasoning` what is known to be no part of such calls, and holds back the rest.
  void Add(std::string_view text, std::string& reasoning);

  // The reasoning has ended. Only whole calls are still held after this.
  void End(std::string& reasoning);

  // The calls that are held were only a thought after all.
  void Release(std::string& reasoning);

  // The calls that are held, each as one piece. Their text is dropped.
  std::vector<CallPiece> Take();

 private:
  // Follows what the parser made of the latest byte of `held_`.
  void Follow(OutputPiece piece, std::string& reasoning);

  std::unique_ptr<CallParser> parser_;  // Null once no more calls can be found.
  bool single_call_;
  std::string held_;              // As the model wrote it.
  std::vector<CallPiece> calls_;  // Those in `held_`.
};

}  // namespace tandem
