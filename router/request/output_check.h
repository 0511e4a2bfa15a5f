#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "router/sampling/schema/output_schemas.h"
#include "router/text/output/output_format.h"

namespace tandem {

// Keeps one output's text, and checks its answer and its calls against their strict schemas when it
// ends. A grammar alone cannot enforce every keyword.
class OutputCheck {
 public:
  // `plan` must outlive this.
  OutputCheck(std::shared_ptr<const OutputSchemas> schemas, const OutputPlan& plan)
      : schemas_(std::move(schemas)), plan_(&plan) {}

  void Add(std::string_view text) { text_ += text; }

  // Of an output that a limit or a stop has `cut_short`, only the calls that are whole are checked.
  absl::Status Finish(bool cut_short) const;

 private:
  std::shared_ptr<const OutputSchemas> schemas_;
  const OutputPlan* plan_;
  std::string text_;
};

}  // namespace tandem
