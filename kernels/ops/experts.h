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

// What a router holds for each expert. Each is [1, experts] or empty.
struct RouterTables {
  Tensor bias;    // Added to the scores, for the choice alone.
  Tensor scales;  // Multiply the weights last.
};

// A matrix for each expert, and their biases: [1, experts * rows of a matrix], or empty.
struct ExpertWeights {
  const Matrix& matrices;
  Tensor biases;
};

// A mixture of experts: choosing them, and running them.
class ExpertOps {
 public:
  virtual ~ExpertOps() = default;

  // If `choose`, writes each row's experts by falling score + bias, the lower index first among
  // equals; otherwise they are given. Then writes their weights, from the scores without the bias.
  // `logits` is [rows, experts].
  virtual void Route(const Routing& routing, Tensor logits, const RouterTables& tables, bool choose,
                     ExpertChoices choices) = 0;

  // The experts run in two halves, between which ranks join their shares of the activations. Rows
  // are grouped by expert, so each matrix is read once.

  // Row i of `inner`, which is [rows * chosen, any], becomes gate_up[expert](in) for choice i.
  // `gate_up` is gated. `order` is [rows, OrderColumns(chosen)], and must be left for Combine,
  // which comes before the next Activate.
  virtual void Activate(Tensor in, Tensor experts, const ExpertWeights& gate_up, Tensor order,
                        Tensor inner) = 0;
  // out = the sum of weight * down[expert](inner), in the order of a row's choices. `scratch` is
  // [rows * chosen, out.columns].
  virtual void Combine(Tensor inner, ExpertChoices choices, const ExpertWeights& down, Tensor order,
                       Tensor scratch, Tensor out) = 0;
  // Four words to sort each choice with.
  static int OrderColumns(int chosen) { return 4 * chosen; }

  // values *= sigmoid(gates), where `gates` is [rows, 1].
  virtual void GateRows(Tensor gates, Tensor values) = 0;
};

}  // namespace tandem
