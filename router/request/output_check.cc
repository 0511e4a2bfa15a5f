#include "router/request/output_check.h"

#include <map>

#include "absl/status/status_macros.h"
#include "router/text/output/argument_value.h"
#include "router/text/output/output_parser.h"

namespace tandem {

absl::Status OutputCheck::Finish(bool cut_short) const {
  // The text is parsed anew, since the client may have asked to get it unparsed.
  OutputPlan plan = *plan_;
  plan.raw = false;
  const OutputPiece output = OutputParser(plan, /*call_id_seed=*/0).Finish(text_);
  std::map<int, CallPiece> calls;
  for (const CallPiece& piece : output.calls) {
    calls[piece.index].name += piece.name;
    calls[piece.index].arguments += piece.arguments;
  }
  StepBudget budget;
  for (const auto& [index, call] : calls) {
    if (cut_short && !IsJson(call.arguments)) continue;
    RETURN_IF_ERROR(schemas_->Check(call.name, call.arguments, budget));
  }
  if (cut_short || !calls.empty()) return absl::OkStatus();
  return schemas_->Check(/*tool=*/"", output.text, budget);
}

}  // namespace tandem
