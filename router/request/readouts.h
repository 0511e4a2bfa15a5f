#pragma once

#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "proto/sampling/row.h"
#include "tandem/v1/inference.pb.h"
#include "tandem/v1/worker.pb.h"

namespace tandem {

// What a trainer reads of one choice, beyond its tokens and their log probabilities: ranks,
// sampling masks and the chosen experts. One thread at a time.
class Readouts {
 public:
  // A sampling mask is a row whose candidates are all of its kept tokens. A GPU sorts those in a
  // time that grows with the square of their number.
  static constexpr int kMaxSamplingMask = 4096;

  Readouts() = default;
  // `is_masked` says that a constraint or a token rule applies.
  Readouts(const v1::GenerateRequest& request, int prompt_length, const SamplingSettings& settings,
           bool is_masked);

  bool wants_masks() const { return wants_masks_; }
  // Asks for what has not been read yet.
  void AddTo(v1::OpenOrder& order) const;

  // Adds the experts that a row brings to `response`, which it sends with `emit` whenever it is
  // full. Call it for each row that counts, before the row's token is added.
  absl::Status TakeExperts(const v1::Row& row, v1::GenerateResponse& response,
                           absl::FunctionRef<void()> emit);
  // `row` must have left out no kept token.
  static void AddMask(const ProcessedRow& row, v1::Token& token);

 private:
  bool sampled_top_ = false;
  bool ranks_ = false;
  bool wants_masks_ = false;
  std::optional<uint32_t> next_experts_;  // The first position whose experts have not been sent.
  size_t ids_per_position_ = 0;           // 0 until the first experts have been sent.
};

}  // namespace tandem
