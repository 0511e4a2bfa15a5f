#pragma once

// The definition of logit processing. Backends replace the scans over the row with faster ones.

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "proto/sampling/floors.h"
#include "proto/sampling/row.h"

namespace tandem {

// Keeps the tokens with the best noisy scores among those offered.
class CandidateList {
 public:
  explicit CandidateList(const RowJob& job) : job_(job) {}

  // Tokens must come in ascending order.
  void Offer(TokenId token, float z);
  // Takes in a list that was offered only later tokens.
  void Merge(const CandidateList& later);
  // A token whose score is below this cannot change the result.
  double threshold() const;
  // Fills in the row's candidates and bound.
  void MoveTo(ProcessedRow& row) const;

 private:
  struct Entry {
    double score;
    Candidate candidate;

    std::pair<double, TokenId> rank() const { return {-score, candidate.token}; }
  };

  void Insert(const Entry& entry);

  const RowJob& job_;
  // A heap with the worst on top. It holds one more than the job asks for, to give the bound.
  std::vector<Entry> best_;
};

// The passes over a whole row. These plain versions define the results; an override must give the
// same bits.
class RowScanner {
 public:
  virtual ~RowScanner() = default;

  // The largest value, or NaN if any is NaN.
  virtual float Max(std::span<const float> x) const;
  // The first token whose value equals `value`. There is one.
  virtual TokenId Find(std::span<const float> x, float value) const;
  virtual void ApplyMask(std::span<float> x, std::span<const uint32_t> mask) const;
  // z = (x - max) / temperature. The two may be the same array.
  virtual void Scale(std::span<const float> x, float max, float temperature, float* z) const;
  // The total Mass of the values at or above `floor`.
  virtual uint64_t MassFrom(std::span<const float> z, float floor) const;
  // Replaces `values` with the values at or above `floor`, in descending order.
  virtual void SortedFrom(std::span<const float> z, float floor, std::vector<float>& values) const;
  // Replaces `tokens` with those whose values are at or above `floor`, in ascending order.
  virtual void TokensFrom(std::span<const float> z, float floor,
                          std::vector<TokenId>& tokens) const;
  // Of the tokens from `first` on (an even one), offers those at or above `floor`, or at least all
  // that could pass the list's threshold.
  virtual void OfferFrom(std::span<const float> z, TokenId first, float floor, const RowJob& job,
                         CandidateList& list) const;
};

// Masks, biases, penalises, scales and truncates `logits`, and finds the candidates for the draw.
ProcessedRow ProcessRow(std::span<const float> logits, const RowJob& job,
                        const RowScanner& scanner = RowScanner());

}  // namespace tandem
