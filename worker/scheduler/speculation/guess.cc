#include "worker/scheduler/speculation/guess.h"

#include <algorithm>

namespace tandem {
namespace {

constexpr float kClaimWeight = 4;  // In tries.
constexpr float kMemory = 0.98F;

int Grade(float claim) {
  return std::clamp(static_cast<int>(claim * HitRates::kGrades), 0, HitRates::kGrades - 1);
}

}  // namespace

float HitRates::Correct(float claim) const {
  const Record& record = records_[Grade(claim)];
  return (record.hits + kClaimWeight * claim) / (record.tries + kClaimWeight);
}

void HitRates::Observe(float claim, bool hit) {
  Record& record = records_[Grade(claim)];
  record = {record.hits * kMemory + (hit ? 1.0F : 0.0F), record.tries * kMemory + 1};
}

void Guess::Follow(TokenId winner) {
  if (entries_.empty()) return;
  const bool hit = entries_.front().token == winner;
  rates_->Observe(entries_.front().claim, hit);
  entries_.erase(entries_.begin(), hit ? entries_.begin() + 1 : entries_.end());
}

std::vector<TokenId> Guess::First(int count) const {
  std::vector<TokenId> tokens(count);
  std::transform(entries_.begin(), entries_.begin() + count, tokens.begin(),
                 [](const Entry& entry) { return entry.token; });
  return tokens;
}

std::vector<float> Guess::Survival(int count) const {
  std::vector<float> survival(std::min(count, size()));
  float all_right = 1;
  for (size_t i = 0; i < survival.size(); ++i) {
    survival[i] = all_right *= rates_->Correct(entries_[i].claim);
  }
  return survival;
}

}  // namespace tandem
