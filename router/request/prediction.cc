#include "router/request/prediction.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "proto/wire.h"

namespace tandem {
namespace {

// A stretch of masked tokens ends at either limit. The second keeps a costly grammar's turn short.
constexpr int kMostMasks = 63;  // With the row that follows them, a worker scores these in a pass.
constexpr std::chrono::milliseconds kMostMaskTime(50);

}  // namespace

// No row follows the last token, so the worker need not know it.
Prediction::Prediction(std::vector<TokenId> output) : tokens_(std::move(output)) {
  if (!tokens_.empty()) tokens_.pop_back();
}

size_t Prediction::Bytes(bool masked, int vocab_size) const {
  constexpr size_t kCopies = 3;  // Here or being made, in an order, and on the wire.
  const size_t masks = masked ? std::min<size_t>(tokens_.size(), kMostMasks) : 0;
  return kCopies * (tokens_.size() * sizeof(TokenId) + masks * vocab_size / 8);
}

void Prediction::AddTo(v1::OpenOrder& order, const ConstrainedSampler* constrained) {
  const int first = order.committed_size();
  const size_t most = std::max(order.max_tokens(), 1U) - 1;
  tokens_.resize(std::min(tokens_.size(), most));
  sent_end_ = 0;
  if (first >= tokens_.size()) return;
  sent_end_ = constrained != nullptr ? first + AddMasks(first, *constrained, *order.mutable_step())
                                     : tokens_.size();
  order.mutable_predicted()->Add(tokens_.begin() + first, tokens_.begin() + sent_end_);
}

int Prediction::AddMasks(int first, const ConstrainedSampler& constrained, v1::StepOrder& step) {
  const auto deadline = std::chrono::steady_clock::now() + kMostMaskTime;
  const std::unique_ptr<GrammarState> grammar = constrained.CloneGrammar();
  int index = first;
  while (index < std::min<int>(tokens_.size(), first + kMostMasks)) {
    const std::vector<uint32_t> allowed = grammar->Mask();
    const TokenId token = tokens_[index];
    const bool is_allowed = grammar->status().ok() && (allowed[token / 32] >> token % 32 & 1) != 0;
    if (!is_allowed || !grammar->Accept(token)) {
      tokens_.resize(index);
      break;
    }
    v1::Mask& mask = *step.add_masks();
    mask.add_indices(index++);
    mask.set_words(MaskToWire(allowed));
    if (std::chrono::steady_clock::now() > deadline) break;
  }
  return index - first;
}

bool Prediction::Follow(int index, TokenId drawn) {
  if (tokens_[index] == drawn) return true;
  *this = Prediction();
  return false;
}

}  // namespace tandem
