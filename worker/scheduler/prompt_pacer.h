#pragma once

#include "worker/scheduler/speculation/pass_costs.h"

namespace tandem {

// Cuts prompts into chunks that hold up the decoding streams only so much. A prompt's rows grow
// dearer with its length, so their cost is taken from the last passes.
class PromptPacer {
 public:
  // `costs` must outlive it.
  explicit PromptPacer(const PassCosts& costs) : costs_(costs) {}

  // The most rows for so many prompts, beside so many rows that decode.
  int PromptRows(int decoding_rows, int prompts) const;
  void Observe(int decoding_rows, int prompt_rows, double seconds);

 private:
  const PassCosts& costs_;
  // Each is 0 until it is known.
  double lone_row_seconds_ = 0;    // Of a pass that decodes one row.
  double prompt_row_seconds_ = 0;  // That one more row of a prompt adds.
};

}  // namespace tandem
