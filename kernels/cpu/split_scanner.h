#pragma once

#include "kernels/cpu/thread_pool.h"
#include "proto/sampling/process_row.h"

namespace tandem::cpu {

// Shares the passes over one row among the pool's threads, which a single stream would leave idle.
// Each pass combines its parts exactly, so the split changes no bit.
class SplitScanner : public RowScanner {
 public:
  SplitScanner(const RowScanner& inner, ThreadPool& pool) : inner_(inner), pool_(pool) {}

  float Max(std::span<const float> x) const override;
  void Scale(std::span<const float> x, float max, float temperature, float* z) const override;
  uint64_t MassFrom(std::span<const float> z, float floor) const override;
  void OfferFrom(std::span<const float> z, TokenId first, float floor, const RowJob& job,
                 CandidateList& list) const override;

  // These are too quick to be worth splitting.
  TokenId Find(std::span<const float> x, float value) const override {
    return inner_.Find(x, value);
  }
  void ApplyMask(std::span<float> x, std::span<const uint32_t> mask) const override {
    inner_.ApplyMask(x, mask);
  }
  void SortedFrom(std::span<const float> z, float floor,
                  std::vector<float>& values) const override {
    inner_.SortedFrom(z, floor, values);
  }
  void TokensFrom(std::span<const float> z, float floor,
                  std::vector<TokenId>& tokens) const override {
    inner_.TokensFrom(z, floor, tokens);
  }

 private:
  int Parts(size_t tokens) const;
  // Calls scan(part, first, count) for each part of the row.
  void ForEachPart(size_t tokens, absl::FunctionRef<void(int, size_t, size_t)> scan) const;

  const RowScanner& inner_;
  ThreadPool& pool_;
};

}  // namespace tandem::cpu
