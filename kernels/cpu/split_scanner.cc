#include "kernels/cpu/split_scanner.h"

#include <algorithm>
#include <atomic>

namespace tandem::cpu {
namespace {

constexpr size_t kMinPartTokens = 2048;
constexpr size_t kPartAlignment = 32;

}  // namespace

int SplitScanner::Parts(size_t tokens) const {
  return std::clamp<int>(tokens / kMinPartTokens, 1, pool_.threads());
}

void SplitScanner::ForEachPart(size_t tokens,
                               absl::FunctionRef<void(int, size_t, size_t)> scan) const {
  const int parts = Parts(tokens);
  const size_t size = tokens / parts / kPartAlignment * kPartAlignment;
  pool_.Run(parts, [&](int part) {
    scan(part, part * size, part + 1 < parts ? size : tokens - part * size);
  });
}

float SplitScanner::Max(std::span<const float> x) const {
  std::vector<float> maxima(Parts(x.size()));
  ForEachPart(x.size(), [&](int part, size_t first, size_t count) {
    maxima[part] = inner_.Max(x.subspan(first, count));
  });
  return inner_.Max(maxima);
}

void SplitScanner::Scale(std::span<const float> x, float max, float temperature, float* z) const {
  ForEachPart(x.size(), [&](int /*part*/, size_t first, size_t count) {
    inner_.Scale(x.subspan(first, count), max, temperature, z + first);
  });
}

uint64_t SplitScanner::MassFrom(std::span<const float> z, float floor) const {
  std::atomic<uint64_t> mass = 0;
  ForEachPart(z.size(), [&](int /*part*/, size_t first, size_t count) {
    mass += inner_.MassFrom(z.subspan(first, count), floor);
  });
  return mass;
}

void SplitScanner::OfferFrom(std::span<const float> z, TokenId first, float floor,
                             const RowJob& job, CandidateList& list) const {
  std::vector<CandidateList> lists(Parts(z.size() - first), CandidateList(job));
  ForEachPart(z.size() - first, [&](int part, size_t offset, size_t count) {
    inner_.OfferFrom(z.first(first + offset + count), first + offset, floor, job, lists[part]);
  });
  for (const CandidateList& part : lists) list.Merge(part);
}

}  // namespace tandem::cpu
