#pragma once

#include <vector>

#include "proto/sampling/token.h"

namespace tandem {

// A drafter's guess at how one sequence goes on.
struct DraftBlock {
  std::vector<TokenId> tokens;
  std::vector<float> confidence;  // That each token is right if those before it are.
};

}  // namespace tandem
