#include <algorithm>

#include "kernels/cpu/latent_kernels.h"

#include "kernels/cpu/vector/entry_chunk-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::cpu::HWY_NAMESPACE {
namespace {

// A row's keys are its listed entries, then its selected ones. Blocks of them are dealt out in turn
// to a fixed number of strands, whose partial softmaxes are merged in order. So the scratch does
// not grow with the context, and it does not matter whether one thread runs the strands or many.
constexpr int kStrandKeys = 256;
constexpr int kStrands = 16;

// The partial softmax of kChunkHeads heads.
struct Partial {
  explicit Partial(float* memory)
      : maxima(memory), weights(memory + kChunkHeads), sums(memory + 2 * kChunkHeads) {}

  float* maxima;
  float* weights;  // Their sum; 0 if the strand has met no key.
  float* sums;     // [kChunkHeads, padded values]
};

template <class Element>
class LatentAttention {
 public:
  LatentAttention(const LatentAttendArgs& args, LatentPass& pass)
      : args_(args),
        pass_(pass),
        groups_(hwy::DivCeil(args.queries.count, kChunkHeads)),
        values_(hwy::RoundUpTo(args.out.width, kChunkPanel)),
        partial_size_(kChunkHeads * (2 + values_)) {}

  void Run() {
    const int units = pass_.places.size() * groups_;
    if (units >= 4 * pass_.pool.threads()) {
      return pass_.pool.Run(units, [&](int unit) HWY_ATTR { Finish(unit, /*computed=*/false); });
    }
    pass_.scratch.resize(std::max(pass_.scratch.size(), units * kStrands * partial_size_));
    pass_.pool.Run(units * kStrands, [&](int task) HWY_ATTR {
      const int unit = task / kStrands;
      const int strand = task % kStrands;
      if (strand * kStrandKeys < Keys(unit / groups_)) {
        Strand(unit, strand, ChunkFor(unit), Stored(unit, strand));
      }
    });
    pass_.pool.Run(units, [&](int unit) HWY_ATTR { Finish(unit, /*computed=*/true); });
  }

 private:
  // A unit is a group of heads of one row.
  int FirstHead(int unit) const { return unit % groups_ * kChunkHeads; }
  int HeadCount(int unit) const {
    return std::min(kChunkHeads, args_.queries.count - FirstHead(unit));
  }
  Partial Stored(int unit, int strand) const {
    return Partial(&pass_.scratch[(unit * kStrands + strand) * partial_size_]);
  }
  EntryChunk& ChunkFor(int unit) const {
    EntryChunk& chunk = EntryChunk::OfThisThread();
    chunk.SetQueries(args_.queries, args_.query_ends, unit / groups_, FirstHead(unit),
                     HeadCount(unit));
    return chunk;
  }

  int Keys(int row) const {
    const int visible = args_.cache.Visible(pass_.places[row].position);
    return args_.listed.count + args_.selection.Count(visible);
  }

  void Strand(int unit, int strand, EntryChunk& chunk, Partial partial) const {
    const int row = unit / groups_;
    const int keys = Keys(row);
    std::fill_n(partial.maxima, kChunkHeads, hwy::LowestValue<float>());
    std::fill_n(partial.weights, kChunkHeads, 0.0F);
    bool started = false;
    for (int block = strand * kStrandKeys; block < keys; block += kStrands * kStrandKeys) {
      for (int first = block; first < std::min(keys, block + kStrandKeys); first += kChunkEntries) {
        const Element* entries[kChunkEntries];
        int count = 0;
        for (int key = first; key < std::min(keys, first + kChunkEntries); ++key) {
          entries[count] = args_.Key<Element>(row, pass_.places[row].pages, key);
          if (entries[count] != nullptr) ++count;
        }
        if (count == 0) continue;
        chunk.Score<Element>({entries, entries + count});
        HWY_ALIGN float keep[kChunkHeads];
        Soften(chunk, count, partial, keep);
        chunk.Weigh(HeadCount(unit), started ? keep : nullptr, partial.sums, values_);
        started = true;
      }
    }
  }

  // Turns the chunk's scores into weights, and says what is to be kept of the earlier sums.
  void Soften(EntryChunk& chunk, int count, Partial partial, float* keep) const {
    const Vector scale = Splat(args_.scale);
    for (int head = 0; head < chunk.padded_heads(); head += kLanes) {
      const Vector old_max = Widen(partial.maxima + head);
      Vector max = old_max;
      for (int key = 0; key < count; ++key) {
        max = hn::Max(max, hn::Mul(Widen(chunk.scores(key) + head), scale));
      }
      const Vector kept = Exp(hn::Sub(old_max, max));
      Vector sum = hn::Mul(Widen(partial.weights + head), kept);
      for (int key = 0; key < count; ++key) {
        float* score = chunk.scores(key) + head;
        const Vector weight = Exp(hn::Sub(hn::Mul(Widen(score), scale), max));
        hn::Store(weight, kFloats, score);
        sum = hn::Add(sum, weight);
      }
      hn::Store(kept, kFloats, keep + head);
      hn::StoreU(max, kFloats, partial.maxima + head);
      hn::StoreU(sum, kFloats, partial.weights + head);
    }
  }

  // Merges the unit's strands, computing each first unless its own task has, and writes the output.
  void Finish(int unit, bool computed) const {
    thread_local std::vector<float> buffer;
    buffer.resize(std::max(buffer.size(), 2 * partial_size_));
    const int row = unit / groups_;
    const int heads = HeadCount(unit);
    const Partial total(buffer.data());
    const float* sinks = args_.sinks.data;
    for (int head = 0; head < heads; ++head) {
      total.maxima[head] =
          sinks != nullptr ? sinks[FirstHead(unit) + head] : hwy::LowestValue<float>();
      total.weights[head] = sinks != nullptr ? 1 : 0;
    }
    std::fill_n(total.sums, heads * values_, 0.0F);

    EntryChunk* chunk = computed ? nullptr : &ChunkFor(unit);
    for (int strand = 0; strand < kStrands && strand * kStrandKeys < Keys(row); ++strand) {
      const Partial part = computed ? Stored(unit, strand) : Partial(&buffer[partial_size_]);
      if (!computed) Strand(unit, strand, *chunk, part);
      for (int head = 0; head < heads; ++head) Merge(part, total, head);
    }
    for (int head = 0; head < heads; ++head) {
      const Vector scale = Splat(1 / total.weights[head]);
      float* out = args_.out.at(row, FirstHead(unit) + head);
      for (int i = 0; i < args_.out.width; i += kLanes) {
        const Vector sum = Widen(total.sums + head * values_ + i);
        StoreUpTo(hn::Mul(sum, scale), out + i, args_.out.width - i);
      }
    }
  }

  void Merge(Partial part, Partial total, int head) const {
    if (part.weights[head] == 0) return;
    const float max = std::max(total.maxima[head], part.maxima[head]);
    const Vector old_scale = Exp(Splat(total.maxima[head] - max));
    const Vector new_scale = Exp(Splat(part.maxima[head] - max));
    for (int i = head * values_; i < (head + 1) * values_; i += kLanes) {
      const Vector kept = hn::Mul(Widen(total.sums + i), old_scale);
      hn::StoreU(hn::MulAdd(Widen(part.sums + i), new_scale, kept), kFloats, total.sums + i);
    }
    total.maxima[head] = max;
    total.weights[head] =
        total.weights[head] * hn::GetLane(old_scale) + part.weights[head] * hn::GetLane(new_scale);
  }

  const LatentAttendArgs& args_;
  LatentPass& pass_;
  const int groups_;
  const int values_;  // Padded.
  const size_t partial_size_;
};

}  // namespace

void AttendToEntriesForTarget(const LatentAttendArgs& args, LatentPass& pass) {
  if (args.cache.fp8) return LatentAttention<std::byte>(args, pass).Run();
  if (pass.precision == Precision::kFloat32) return LatentAttention<float>(args, pass).Run();
  LatentAttention<hwy::bfloat16_t>(args, pass).Run();
}

}  // namespace tandem::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::cpu {

HWY_EXPORT(AttendToEntriesForTarget);

void AttendToEntries(const LatentAttendArgs& args, LatentPass& pass) {
  HWY_DYNAMIC_DISPATCH(AttendToEntriesForTarget)(args, pass);
}

}  // namespace tandem::cpu
#endif
