#pragma once

#include "kernels/tensor.h"

namespace tandem {

inline constexpr int kMaxExperts = 1024;
inline constexpr int kMaxChosenExperts = 32;

// How a router's logits become scores.
enum class ExpertScore {
  kSoftmax,
  kSigmoid,
  kSqrtSoftplus,
};

struct Routing {
  int experts = 0;  // At most kMaxExperts.
  int chosen = 0;   // For each row; at most kMaxChosenExperts.
  ExpertScore score = ExpertScore::kSigmoid;
  // The experts form `groups` equal runs, each ranked by the sum of its two best biased scores.
  // Only those in the best `chosen_groups` can be chosen.
  int groups = 1;
  int chosen_groups = 1;
  bool normalize = true;  // Divides the chosen scores by their sum.
  float scale = 1;        // Multiplies them last.
};

// The experts of each row, and how much each counts. Both are [rows, chosen].
struct ExpertChoices {
  Tensor experts;  // Whole numbers.
  Tensor weights;
};

// A mixture of experts: choosing them, and running them.
class ExpertOps {
 public:
  virtual ~ExpertOps() = default;

  // If `choose`, writes each row's experts by falling score + bias, the lower index first among
  // equals; otherwise they are given. Then writes their weights, from the scores without the bias.
  // `logits` is [rows, experts], and `bias` is [1, experts] or empty.
  virtual void Route(const Routing& routing, Tensor logits, Tensor bias, bool choose,
                     ExpertChoices choices) = 0;

  // out = the sum of weight * down[expert](gate_up[expert](in)), in the order of the choices. Rows
  // are grouped by expert, so each chosen expert is read once. `gate_up` is gated, and both have
  // one matrix for each expert. `scratch` is [rows, ScratchColumns()].
  virtual void Mix(Tensor in, ExpertChoices choices, const Matrix& gate_up, const Matrix& down,
                   Tensor scratch, Tensor out) = 0;
  // For each choice: its activations, its result, and four words to sort it with.
  static int ScratchColumns(int chosen, const MatrixShape& down) {
    return chosen * (down.columns + down.rows + 4);
  }

  // values *= sigmoid(gates), where `gates` is [rows, 1].
  virtual void GateRows(Tensor gates, Tensor values) = 0;
};

}  // namespace tandem
