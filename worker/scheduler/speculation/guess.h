#pragma once

#include <array>
#include <deque>
#include <vector>

#include "proto/sampling/token.h"

namespace tandem {

// How often a drafter's tokens have been right of late, for each grade of sureness that it claimed.
class HitRates {
 public:
  static constexpr int kGrades = 10;

  // `claim` is a probability. It stands until the drafter's record says otherwise.
  float Correct(float claim) const;
  void Observe(float claim, bool hit);

 private:
  struct Record {
    float hits = 0;
    float tries = 0;
  };

  std::array<Record, kGrades> records_;
};

// Tokens that a drafter expects a sequence to go on with. Each winner is checked against them
// whether or not they were verified, so learning that a drafter is useless costs no row.
class Guess {
 public:
  // `rates` must outlive the guess.
  void Restart(HitRates& rates) {
    rates_ = &rates;
    entries_.clear();
  }
  // `claim` is the drafter's probability that the token is right if those before it are.
  void Add(TokenId token, float claim) { entries_.push_back({token, claim}); }
  void Follow(TokenId winner);

  int size() const { return static_cast<int>(entries_.size()); }
  std::vector<TokenId> First(int count) const;
  // For each of the first tokens, the probability that it and all before it are right.
  std::vector<float> Survival(int count) const;

 private:
  struct Entry {
    TokenId token;
    float claim;
  };

  HitRates* rates_ = nullptr;
  std::deque<Entry> entries_;
};

}  // namespace tandem
