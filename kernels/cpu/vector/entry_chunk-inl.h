// Products between many heads and a few cached entries. Highway includes this once for each target.
#if defined(TANDEM_KERNELS_CPU_ENTRY_CHUNK_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TANDEM_KERNELS_CPU_ENTRY_CHUNK_INL_H_
#undef TANDEM_KERNELS_CPU_ENTRY_CHUNK_INL_H_
#else
#define TANDEM_KERNELS_CPU_ENTRY_CHUNK_INL_H_
#endif

#include <hwy/aligned_allocator.h>

#include <span>

#include "kernels/cpu/vector/simd-inl.h"
#include "kernels/formats/convert.h"
#include "kernels/ops/latent_attention.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::cpu::HWY_NAMESPACE {

inline constexpr int kChunkEntries = 64;
inline constexpr int kChunkHeads = 32;
// A tile's columns. Heads and values are padded to a multiple of it.
inline constexpr int kChunkPanel = 2 * kLanes;

// Up to kChunkHeads queries of one row, and up to kChunkEntries entries widened to float32, small
// enough to stay in the L2 cache. Lanes run across heads in a score and across values in a weighted
// sum, so every sum is one lane's, in order.
class EntryChunk {
 public:
  static EntryChunk& OfThisThread() {
    thread_local EntryChunk chunk;
    return chunk;
  }

  // Each head of `ends`, which may be empty, continues that of `queries`.
  void SetQueries(Heads queries, Heads ends, int row, int first_head, int heads) {
    width_ = queries.width + ends.width;
    heads_ = hwy::RoundUpTo(heads, kChunkPanel);
    for (int head = 0; head < heads_; ++head) {
      float* to = &queries_[head / kChunkPanel * width_ * kChunkPanel + head % kChunkPanel];
      for (const Heads& part : {queries, ends}) {
        const float* from = part.at(row, first_head + HWY_MIN(head, heads - 1));
        for (int i = 0; i < part.width; ++i, to += kChunkPanel) *to = from[i];
      }
    }
  }

  // Loads the entries, and multiplies each by each query.
  template <class Element>
  void Score(std::span<const Element* const> entries) {
    count_ = entries.size();
    for (int entry = 0; entry < count_; ++entry) {
      Load(entries[entry], entries[HWY_MIN(entry + 4, count_ - 1)], &entries_[entry * kStride]);
    }
    for (int head = 0; head < heads_; head += kChunkPanel) {
      Multiply<kStride, 1, kChunkPanel>(entries_.data(), count_, &queries_[head * width_], width_,
                                        nullptr, &scores_[head], kChunkHeads);
    }
  }

  int padded_heads() const { return heads_; }
  float* scores(int entry) { return &scores_[entry * kChunkHeads]; }

  // sums[h] = sums[h] * keep[h] + the entries weighted by head h's scores. A null `keep` is zeros.
  // `sums` is [heads, values], both padded.
  void Weigh(int heads, const float* keep, float* sums, int values) const {
    for (int i = 0; i < values; i += kChunkPanel) {
      Multiply<1, kChunkHeads, kStride>(scores_.data(), heads, &entries_[i], count_, keep, sums + i,
                                        values);
    }
  }

 private:
  // An odd number of cache lines, so that a column's values fall in different sets.
  static constexpr int kStride = kMaxEntryWidth + 16;
  static constexpr int kRows = kRegisters >= 32 ? 8 : 6;

  template <class Element>
  HWY_INLINE void Load(const Element* from, const Element* ahead, float* to) const {
    int i = 0;
    for (; i + kLanes <= width_; i += kLanes) {
      if (i * sizeof(Element) % 64 == 0) hwy::Prefetch(ahead + i);
      hn::Store(Widen(from + i), kFloats, to + i);
    }
    for (; i < width_; ++i) to[i] = hwy::ConvertScalarTo<float>(from[i]);
  }

  // An entry of an FP8 cache.
  HWY_INLINE void Load(const std::byte* codes, const std::byte* ahead, float* to) const {
    const int scale_offset = EntryCache{.width = width_}.scale_offset();
    const float scale = *reinterpret_cast<const float*>(codes + scale_offset);
    int i = 0;
    for (; i + kLanes <= width_; i += kLanes) {
      if (i % 64 == 0) hwy::Prefetch(ahead + i);
      hn::Store(hn::Mul(Widen(codes + i), Splat(scale)), kFloats, to + i);
    }
    for (; i < width_; ++i) to[i] = Float8Value(codes[i]) * scale;
  }

  // c[m] = c[m] * keep[m] + sum over k of a[m * kRowStep + k * kStep] * b[k * kPanelStep], where
  // the items of b and c are panels. It may compute rows up to the next multiple of 4.
  template <int kRowStep, int kStep, int kPanelStep>
  static void Multiply(const float* a, int rows, const float* b, int depth, const float* keep,
                       float* c, int c_step) {
    for (int left = hwy::RoundUpTo(rows, 4); left > 0;) {
      const int taken = left == kRows || left >= kRows + 4 ? kRows : 4;
      (taken == 4 ? Tile<4, kRowStep, kStep, kPanelStep>
                  : Tile<kRows, kRowStep, kStep, kPanelStep>)(a, b, depth, keep, c, c_step);
      a += taken * kRowStep;
      c += taken * c_step;
      if (keep != nullptr) keep += taken;
      left -= taken;
    }
  }

  template <int kCount, int kRowStep, int kStep, int kPanelStep>
  static HWY_NOINLINE void Tile(const float* a, const float* b, int depth, const float* keep,
                                float* c, int c_step) {
    Vector sums[kCount][2];
    TANDEM_UNROLL
    for (int i = 0; i < 2 * kCount; ++i) {
      sums[i / 2][i % 2] =
          keep == nullptr ? hn::Zero(kFloats)
                          : hn::Mul(Widen(c + i / 2 * c_step + i % 2 * kLanes), Splat(keep[i / 2]));
    }
    for (int k = 0; k < depth; ++k, a += kStep, b += kPanelStep) {
      const Vector first = hn::Load(kFloats, b);
      const Vector second = hn::Load(kFloats, b + kLanes);
      TANDEM_UNROLL
      for (int row = 0; row < kCount; ++row) {
        const Vector x = Splat(a[row * kRowStep]);
        sums[row][0] = hn::MulAdd(x, first, sums[row][0]);
        sums[row][1] = hn::MulAdd(x, second, sums[row][1]);
      }
    }
    TANDEM_UNROLL
    for (int i = 0; i < 2 * kCount; ++i) {
      hn::StoreU(sums[i / 2][i % 2], kFloats, c + i / 2 * c_step + i % 2 * kLanes);
    }
  }

  using Memory = hwy::AlignedVector<float>;
  Memory queries_ = Memory(kChunkHeads * kMaxEntryWidth);  // [panels, width, kChunkPanel]
  Memory entries_ = Memory(kChunkEntries * kStride);
  Memory scores_ = Memory(kChunkEntries * kChunkHeads);
  int width_ = 0;
  int heads_ = 0;
  int count_ = 0;
};

}  // namespace tandem::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
