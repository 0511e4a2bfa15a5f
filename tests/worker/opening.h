#pragma once

#include <cstdint>
#include <vector>

#include "proto/wire.h"

namespace tandem {

// Default settings, and credit for all of its tokens.
inline v1::OpenOrder Opening(const std::vector<TokenId>& prompt, int max_tokens,
                             int age_seconds = 0) {
  v1::OpenOrder open;
  open.mutable_prompt()->Add(prompt.begin(), prompt.end());
  *open.mutable_policy() = ToWire(SamplingSettings());
  open.set_max_tokens(max_tokens);
  open.set_candidates(kDefaultCandidates);
  open.set_top_logprobs(2);
  open.set_age_micros(age_seconds * uint64_t{1'000'000});
  open.mutable_step()->set_credit(max_tokens);
  return open;
}

}  // namespace tandem
