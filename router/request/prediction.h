#pragma once

#include <cstddef>
#include <vector>

#include "router/sampling/constrained_sampler.h"
#include "tandem/v1/worker.pb.h"

namespace tandem {

// The output that a client expects. A worker computes it like a prompt, and every token is still
// drawn from its own row, so a wrong prediction costs time and nothing else. One thread at a time.
class Prediction {
 public:
  Prediction() = default;
  // `output` begins with any resumed tokens.
  explicit Prediction(std::vector<TokenId> output);

  // The most memory that it and its orders take.
  size_t Bytes(bool masked, int vocab_size) const;

  // Adds what is expected after the order's committed tokens. `constrained` is the sampler, if it
  // masks tokens. Then only a stretch is added, since each token's mask must go with it.
  void AddTo(v1::OpenOrder& order, const ConstrainedSampler* constrained);
  // Whether the last order gave the worker this index of the output, and any mask for it.
  bool covers(int index) const { return index < sent_end_; }
  // Takes the token that was drawn at a covered index. Returns whether it was the expected one.
  bool Follow(int index, TokenId drawn);
  // Whether the stretch ends at this length, and a new order would bring the next.
  bool has_more_after(int length) const { return length == sent_end_ && length < tokens_.size(); }

 private:
  // Returns how many tokens from `first` on have got their masks.
  int AddMasks(int first, const ConstrainedSampler& constrained, v1::StepOrder& step);

  std::vector<TokenId> tokens_;
  int sent_end_ = 0;
};

}  // namespace tandem
