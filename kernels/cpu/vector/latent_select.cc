#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <numeric>

#include "kernels/cpu/latent_kernels.h"

#include "kernels/cpu/vector/entry_chunk-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::cpu::HWY_NAMESPACE {
namespace {

// Adds heads [first_head, first_head + kChunkHeads) to the scores of keys [begin, end).
template <class Element>
void AddScores(Heads queries, Heads weights, const EntryCache& keys, const int32_t* pages, int row,
               int first_head, int begin, int end, float* scores) {
  const int heads = std::min(kChunkHeads, queries.count - first_head);
  EntryChunk& chunk = EntryChunk::OfThisThread();
  chunk.SetQueries(queries, /*ends=*/{}, row, first_head, heads);
  float gains[kChunkHeads] = {};
  std::copy_n(weights.at(row, 0) + first_head, heads, gains);
  for (int first = begin; first < end; first += kChunkEntries) {
    const int count = std::min(kChunkEntries, end - first);
    const Element* entries[kChunkEntries];
    for (int i = 0; i < count; ++i) entries[i] = keys.Find<Element>(pages, first + i);
    chunk.Score<Element>({entries, entries + count});
    for (int i = 0; i < count; ++i) {
      scores[first + i] += SumAcrossLanes(0, heads, [&](int head, Vector sums) HWY_ATTR {
        const Vector positive = hn::ZeroIfNegative(LoadUpTo(chunk.scores(i) + head, heads - head));
        return hn::MulAdd(positive, Widen(gains + head), sums);
      });
    }
  }
}

}  // namespace

void ScoreKeysForTarget(Heads queries, Heads weights, const EntryCache& keys,
                        const LatentPass& pass, int row, int begin, int end, float* scores) {
  const auto add =
      pass.precision == Precision::kFloat32 ? AddScores<float> : AddScores<hwy::bfloat16_t>;
  std::fill(scores + begin, scores + end, 0.0F);
  for (int head = 0; head < queries.count; head += kChunkHeads) {
    add(queries, weights, keys, pass.places[row].pages, row, head, begin, end, scores);
  }
}

}  // namespace tandem::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::cpu {

HWY_EXPORT(ScoreKeysForTarget);

namespace {

constexpr int kTaskKeys = 1024;

// An integer that orders as the score does, with -0 equal to 0.
uint32_t ScoreRank(float score) {
  constexpr uint32_t kSign = 1U << 31;
  const auto bits = std::bit_cast<uint32_t>(score);
  return bits > kSign ? ~bits : bits | kSign;
}

// Writes the indices of the `count` largest scores, which are fewer than all, in ascending order.
void KeepLargest(std::span<const float> scores, int count, int32_t* out) {
  // A histogram of the leading bits leaves few candidates for the last place.
  constexpr int kShift = 20;
  std::array<int, 1 << (32 - kShift)> histogram = {};
  for (const float score : scores) ++histogram[ScoreRank(score) >> kShift];
  uint32_t bucket = histogram.size() - 1;
  for (; histogram[bucket] < count; --bucket) count -= histogram[bucket];

  thread_local std::vector<uint32_t> candidates;
  candidates.clear();
  for (const float score : scores) {
    if (ScoreRank(score) >> kShift == bucket) candidates.push_back(ScoreRank(score));
  }
  std::ranges::nth_element(candidates, candidates.begin() + count - 1, std::greater());
  const uint32_t last = candidates[count - 1];
  int ties = std::count(candidates.begin(), candidates.begin() + count, last);
  for (size_t i = 0; i < scores.size(); ++i) {
    const uint32_t rank = ScoreRank(scores[i]);
    if (rank > last || (rank == last && ties-- > 0)) *out++ = i;
  }
}

}  // namespace

void SelectEntries(Heads queries, Heads weights, const EntryCache& keys, Selection out,
                   LatentPass& pass) {
  const auto visible = [&](int row) { return keys.Visible(pass.places[row].position); };
  std::vector<int> choosing;  // The rows that see more than they may select.
  int longest = 0;
  for (int row = 0; row < pass.places.size(); ++row) {
    longest = std::max(longest, visible(row));
    if (visible(row) > out.most) {
      choosing.push_back(row);
    } else {
      std::iota(out.row(row), out.row(row) + visible(row), 0);
    }
  }
  // A few rows at a time, since each needs a score for every key.
  const int spans = hwy::DivCeil(longest, kTaskKeys);
  for (std::span<const int> left = choosing; !left.empty();) {
    const auto rows = left.first(std::min<size_t>(left.size(), 4 * pass.pool.threads()));
    left = left.subspan(rows.size());
    pass.scratch.resize(std::max(pass.scratch.size(), rows.size() * longest));
    const auto scores = [&](size_t index) { return &pass.scratch[index * longest]; };
    pass.pool.Run(rows.size() * spans, [&](int task) {
      const int row = rows[task / spans];
      const int begin = task % spans * kTaskKeys;
      const int end = std::min(begin + kTaskKeys, visible(row));
      if (begin >= end) return;
      HWY_DYNAMIC_DISPATCH(ScoreKeysForTarget)
      (queries, weights, keys, pass, row, begin, end, scores(task / spans));
    });
    pass.pool.Run(rows.size(), [&](int i) {
      KeepLargest({scores(i), scores(i) + visible(rows[i])}, out.most, out.row(rows[i]));
    });
  }
}

}  // namespace tandem::cpu
#endif
