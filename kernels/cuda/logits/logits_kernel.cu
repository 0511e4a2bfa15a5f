// ProcessRow of proto/sampling, with the same bits. Masses are integers and selections exact, so
// the order in which threads meet tokens never shows.

#include "kernels/cuda/logits/logits_kernel.h"

#include <algorithm>

#include "kernels/cuda/logits/logit_scratch.h"

namespace tandem::cuda {
namespace {

constexpr int kMaxWarps = 16;

// All of a block's threads call each method together, and get the same result.
class RowBlock {
 public:
  TANDEM_DEVICE RowBlock(const LogitParams& p, int job)
      : job_(p.jobs[job]), scratch_(p, job), spans_(DivideUp(job_.vocab_size, kSpanTokens)) {}

  TANDEM_DEVICE void Run() const {
    if (leads()) *job_.result = {.bound = kMinusInfinity};
    const float raw_max = ValueOf(BestRank(scratch_.best_raw, job_.vocab_size));
    RowFault fault = std::isfinite(raw_max) ? RowFault::kNone : RowFault::kNotFinite;
    float floor = 1;  // Of the kept tokens' z. It stays above 0 if only the best token is kept.
    if (fault == RowFault::kNone && job_.samples) {
      fault = Sample(floor);
    } else if (fault == RowFault::kNone) {
      Report(job_.given, 0);
    }
    SyncBlock();
    if (fault == RowFault::kNone && job_.top_logprobs >= 0) AddLogprobs(floor);
    if (leads()) job_.result->fault = fault;
    if (leads() && job_.winner != nullptr) {
      *job_.winner = job_.result->candidates > 0 ? candidates()[0].token : 0;
    }
  }

 private:
  TANDEM_DEVICE static bool leads() { return ThreadIndex() == 0; }
  TANDEM_DEVICE Candidate* candidates() const {
    return reinterpret_cast<Candidate*>(job_.result + 1);
  }

  template <class Body>
  TANDEM_DEVICE static void ForEach(int count, Body body) {
    for (int i = ThreadIndex(); i < count; i += BlockThreads()) body(i);
  }

  // Calls body(span) with a whole warp, for each span whose largest value is at least `floor`.
  template <class Body>
  TANDEM_DEVICE void ForSpansFrom(const Series& series, float floor, Body body) const {
    for (int first = Warp(); first < spans_; first += BlockThreads()) {
      const int own = first + Lane() * BlockWarps();
      for (uint32_t left = Ballot(own < spans_ && series.largest[own] >= floor); left != 0;
           left &= left - 1) {
        const int lane = CountBits(~left & (left - 1));  // The lowest that is left.
        body(first + lane * BlockWarps());
      }
    }
  }

  // Calls body(token, value) for this lane's tokens of the span, having loaded them all.
  template <class Body>
  TANDEM_DEVICE void ScanSpan(const Series& series, int span, Body body) const {
    constexpr int kLaneTokens = kSpanTokens / kWarpLanes;
    const int first = span * kSpanTokens + Lane();
    float values[kLaneTokens];
    TANDEM_UNROLL
    for (int i = 0; i < kLaneTokens; ++i) values[i] = series.values[first + i * kWarpLanes];
    TANDEM_UNROLL
    for (int i = 0; i < kLaneTokens; ++i) {
      if (first + i * kWarpLanes < job_.vocab_size) body(first + i * kWarpLanes, values[i]);
    }
  }

  // Calls body(token, value) for each value at or above `floor`.
  template <class Body>
  TANDEM_DEVICE void ScanFrom(const Series& series, float floor, Body body) const {
    ForSpansFrom(series, floor, [&](int span) {
      ScanSpan(series, span, [&](int token, float value) {
        if (value >= floor) body(token, value);
      });
    });
  }

  template <class Combine>
  TANDEM_DEVICE static uint64_t Reduce(uint64_t value, Combine combine) {
    return BlockReduce(value, combine, Shared<uint64_t>());
  }

  template <class Weight>
  TANDEM_DEVICE uint64_t WeightFrom(const Series& series, float floor, Weight weight) const {
    uint64_t sum = 0;
    if (std::is_same_v<Weight, ByMass> && floor <= kLeastWithMass) {
      ForEach(spans_, [&](int span) { sum += series.masses[span]; });
    } else {
      ScanFrom(series, floor, [&](int /*token*/, float value) { sum += weight(value); });
    }
    return Reduce(sum, Plus());
  }

  // Lists the tokens whose values are in [low, high), in any order. Returns how many.
  TANDEM_DEVICE int Collect(const Series& series, float low, float high) const {
    int* count = Shared<int>() + 2 * kMaxWarps;
    if (leads()) *count = 0;
    SyncBlock();
    ScanFrom(series, low, [&](int token, float value) {
      if (value < high) scratch_.tokens[AtomicAdd(count, 1)] = token;
    });
    SyncBlock();
    const int collected = *count;
    SyncBlock();
    return collected;
  }

  // The largest value in [low, high] that `holds` of. It holds of `low` and never again once it
  // has failed.
  template <class Test>
  TANDEM_DEVICE static float Bisect(float low, float high, Test holds) {
    uint32_t good = OrderOf(low);
    for (uint32_t last = OrderOf(high); good < last;) {
      const uint32_t middle = last - (last - good) / 2;
      if (holds(FloatOfOrder(middle))) {
        good = middle;
      } else {
        last = middle - 1;
      }
    }
    return FloatOfOrder(good) + 0.0F;
  }

  // The largest z such that the tokens from it up weigh more than `limit`, or `lowest` if none
  // above that does. Most rows have few tokens near the top, so it first finds the band to search.
  template <class Weight>
  TANDEM_DEVICE float FloorBeyond(const Series& z, uint64_t limit, float lowest,
                                  Weight weight) const {
    uint64_t above = 0;
    float high = 1;
    for (float step = -3; high > lowest; step = step > -24 ? 2 * step : kKeepAll) {
      const float low = Max(step, lowest);
      const uint64_t through = WeightFrom(z, low, weight);
      if (through > limit) {
        const int count = Collect(z, low, high);
        return Bisect(low, high, [&](float floor) {
          uint64_t sum = 0;
          ForEach(count, [&](int i) {
            const float value = z.values[scratch_.tokens[i]];
            if (value >= floor) sum += weight(value);
          });
          return above + Reduce(sum, Plus()) > limit;
        });
      }
      above = through;
      high = low;
    }
    return lowest;
  }

  TANDEM_DEVICE void Report(TokenId token, float z) const {
    if (!leads()) return;
    job_.result->candidates = 1;
    candidates()[0] = {.token = token, .z = z};
  }

  TANDEM_DEVICE void KeepOnly(TokenId best) const {
    const TokenId token = job_.given >= 0 ? job_.given : best;
    Report(token, token == best ? 0 : kMinusInfinity);
    if (!leads() || !job_.sampled_top) return;
    job_.result->top[0] = {best, 0};
    job_.result->top_count = Min(job_.top_logprobs, 1);
    job_.result->rank = job_.ranks && token == best ? 1 : 0;
  }

  TANDEM_DEVICE float Floor() const {
    const Series& z = scratch_.z;
    if (job_.mirostat) return MirostatFloor(WeightFrom(z, kKeepAll, ByMass()), job_.mu);
    float floor = kKeepAll;
    if (job_.top_k > 0 && job_.top_k < job_.vocab_size) {
      floor = FloorBeyond(z, job_.top_k - 1, floor, ByCount());
    }
    if (job_.top_p < 1) {
      floor =
          FloorBeyond(z, TopPLimit(WeightFrom(z, floor, ByMass()), job_.top_p), floor, ByMass());
    }
    return Max(floor, job_.min_p_floor);
  }

  TANDEM_DEVICE RowFault Sample(float& floor) const {
    const uint64_t best = BestRank(scratch_.best_adjusted, job_.vocab_size);
    if (ValueOf(best) == kMinusInfinity) return RowFault::kNothingAllowed;
    if (!std::isfinite(ValueOf(best))) return RowFault::kNotFinite;
    if (job_.temperature == 0) {
      KeepOnly(TokenOf(best));
      return RowFault::kNone;
    }
    floor = Floor();
    if (floor > 0) {
      // The temperature may have rounded an earlier token's z to 0 too.
      uint64_t first = 0;
      ScanFrom(scratch_.z, 0, [&](int token, float z) { first = Max(first, RankOf(z, token)); });
      KeepOnly(TokenOf(Reduce(first, Larger())));
      return RowFault::kNone;
    }
    const uint64_t mass = WeightFrom(scratch_.z, floor, ByMass());
    if (leads()) job_.result->lse = LogOfMass(mass);
    if (job_.given >= 0) {
      const float z = scratch_.z.values[job_.given];
      Report(job_.given, z >= floor ? z : kMinusInfinity);
    } else {
      if (floor > kKeepAll) DropScoresBelow(floor);
      RankContenders(CollectContenders());
    }
    return RowFault::kNone;
  }

  // Takes the tokens whose z is below the floor out of the rough scores.
  TANDEM_DEVICE void DropScoresBelow(float floor) const {
    const Series& rough = scratch_.rough;
    ForEach(spans_, [&](int span) {
      if (scratch_.z.largest[span] < floor) rough.largest[span] = kMinusInfinity;
    });
    ForSpansFrom(scratch_.z, floor, [&](int span) {
      float largest = kMinusInfinity;
      ScanSpan(rough, span, [&](int token, float score) {
        if (scratch_.z.values[token] < floor) rough.values[token] = score = kMinusInfinity;
        largest = Max(largest, score);
      });
      largest = WarpReduce(largest, Larger());
      if (Lane() == 0) rough.largest[span] = largest;
    });
    SyncBlock();
  }

  // Lists the tokens whose rough scores leave them a chance of being a candidate or the bound.
  TANDEM_DEVICE int CollectContenders() const {
    const Series& rough = scratch_.rough;
    float own_best = kMinusInfinity;
    ForEach(spans_, [&](int span) { own_best = Max(own_best, rough.largest[span]); });
    // If so many threads' best scores reach a value, so many tokens' do. That is close enough
    // where many threads have one.
    const auto threads_from = [&](float score) {
      return Reduce(own_best >= score ? 1 : 0, Plus());
    };
    const bool by_threads = threads_from(kKeepAll) > 4 * job_.candidates;
    if (!by_threads && WeightFrom(rough, kKeepAll, ByCount()) <= BlockThreads()) {
      return Collect(rough, kKeepAll, INFINITY);
    }
    const float reached = Bisect(kKeepAll, 64, [&](float score) {
      return (by_threads ? threads_from(score) : WeightFrom(rough, score, ByCount())) >
             job_.candidates;
    });
    const float margin = 1e-3F + 1e-6F * fabsf(reached);
    return Collect(rough, fmaxf(reached - margin, kKeepAll), INFINITY);
  }

  TANDEM_DEVICE void RankContenders(int count) const {
    const float* z = scratch_.z.values;
    const TokenId* tokens = scratch_.tokens;
    double* scores = scratch_.scores;
    ForEach(count,
            [&](int i) { scores[i] = z[tokens[i]] + Gumbel(job_.noise, job_.index, tokens[i]); });
    SyncBlock();
    ForEach(count, [&](int i) {
      const double score = scores[i];
      const TokenId token = tokens[i];
      int better = 0;
      for (int j = 0; j < count && better <= job_.candidates; ++j) {
        better += scores[j] > score || (scores[j] == score && tokens[j] < token) ? 1 : 0;
      }
      if (better < job_.candidates) candidates()[better] = {.token = token, .z = z[token]};
      if (better == job_.candidates) job_.result->bound = score;
    });
    if (leads()) job_.result->candidates = Min(count, job_.candidates);
  }

  TANDEM_DEVICE void AddLogprobs(float floor) const {
    const Series& raw = scratch_.raw;
    const float lse = LogOfMass(WeightFrom(raw, kKeepAll, ByMass()));
    ForEach(job_.result->candidates,
            [&](int i) { candidates()[i].logprob = raw.values[candidates()[i].token] - lse; });
    if (job_.sampled_top && floor > 0) return;  // KeepOnly has listed the one token.
    ListLikeliest(job_.sampled_top ? scratch_.z : raw, job_.sampled_top ? floor : kKeepAll,
                  job_.sampled_top ? job_.result->lse : lse);
  }

  // Fills in `top` and `rank`, of the tokens whose values are at or above `floor`.
  TANDEM_DEVICE void ListLikeliest(const Series series, float floor, float lse) const {
    const TokenId own = candidates()[0].token;
    if (job_.ranks && series.values[own] >= floor) {
      const float own_value = series.values[own];
      uint64_t not_after = 0;
      ScanFrom(series, own_value, [&](int token, float value) {
        not_after += value > own_value || token <= own ? 1 : 0;
      });
      not_after = Reduce(not_after, Plus());
      if (leads()) job_.result->rank = static_cast<int>(not_after);
    }
    if (job_.top_logprobs == 0) return;

    const int count =
        Collect(series, FloorBeyond(series, job_.top_logprobs - 1, floor, ByCount()), 1);
    const int listed = Min(count, job_.top_logprobs);
    uint64_t last = ~uint64_t{0};
    for (int place = 0; place < listed; ++place) {
      uint64_t next = 0;
      ForEach(count, [&](int i) {
        // Adding 0 turns the -0 that a high temperature can leave into the 0 that it ties with.
        const uint64_t rank = RankOf(series.values[scratch_.tokens[i]] + 0.0F, scratch_.tokens[i]);
        if (rank < last) next = Max(next, rank);
      });
      last = Reduce(next, Larger());
      if (leads()) job_.result->top[place] = {TokenOf(last), ValueOf(last) - lse};
    }
    if (leads()) job_.result->top_count = listed;
  }

  const DeviceJob& job_;
  const LogitScratch scratch_;
  const int spans_;
};

// A block for each row.
TANDEM_KERNEL(kMaxWarps* kWarpLanes) ChooseKernel(LogitParams p) { RowBlock(p, BlockX()).Run(); }

}  // namespace

void LaunchLogits(Context& context, const LogitParams& params) {
  LaunchLogitScans(context, params);
  const int warps = std::clamp(params.spans / 16, 1, kMaxWarps);
  Launch(context, ChooseKernel,
         {.x = params.job_count,
          .threads = warps * kWarpLanes,
          .shared_bytes = kMaxWarps * sizeof(uint64_t) + sizeof(int)},
         params);
}

}  // namespace tandem::cuda
