#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "router/sampling/sampler.h"

namespace tandem {

struct Proposal {
  std::vector<TokenId> tokens;  // What may follow the committed output.
  int matched = 0;              // How many of the last committed tokens fit this guess too.
  bool more_coming = false;     // The drafter is still working, and will soon have more tokens.
};

// Guesses how one request goes on. A wrong guess costs time and nothing else. One thread at a
// time.
class Drafter {
 public:
  static constexpr int kMostTokens = 32;

  virtual ~Drafter() = default;

  // `sampler` is the request's, whose output only grows from call to call. `limit` bounds that.
  virtual Proposal Propose(const Sampler& sampler, int limit) = 0;
  // A pass has verified one of its tokens, and found it right.
  virtual void CountAccepted() {}
};

}  // namespace tandem
