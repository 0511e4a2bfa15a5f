// ProcessRow of proto/sampling, with the same bits. Masses are integers and selections exact, so
// the order in which threads meet tokens never shows.

#include "kernels/cuda/logits_kernel.h"

#include <algorithm>

#include "kernels/cuda/device.h"
#include "proto/sampling/floors.h"

namespace tandem::cuda {
namespace {

constexpr int kMaxWarps = 16;
constexpr float kLeastWithMass = -29;  // Below this, Mass rounds to 0.
constexpr uint32_t kNanOrder = ~0U;

// Sorts by value, and then the lower token first.
TANDEM_DEVICE uint64_t RankOf(float value, TokenId token) {
  return uint64_t{std::isnan(value) ? kNanOrder : OrderOf(value)} << 32 |
         ~static_cast<uint32_t>(token);
}
TANDEM_DEVICE float ValueOf(uint64_t rank) { return FloatOfOrder(rank >> 32); }
TANDEM_DEVICE TokenId TokenOf(uint64_t rank) { return ~static_cast<uint32_t>(rank); }

struct ByMass {
  TANDEM_DEVICE uint64_t operator()(float z) const { return z < kLeastWithMass ? 0 : Mass(z); }
};

struct ByCount {
  TANDEM_DEVICE uint64_t operator()(float /*z*/) const { return 1; }
};

// Gumbel within 1e-5, for telling which tokens need the exact one.
TANDEM_DEVICE float RoughGumbel(double u) {
  return -logf(u < 0.5 ? -log1pf(-static_cast<float>(u)) : -logf(static_cast<float>(1 - u)));
}

// All of a block's threads call each method together, and get the same result.
class RowBlock {
 public:
  TANDEM_DEVICE RowBlock(const DeviceJob& job, const LogitParams& p)
      : job_(job),
        vocab_size_(job.vocab_size),
        scores_(reinterpret_cast<double*>(p.scratch +
                                          BlockX() * kScratchBytesPerToken * p.scratch_tokens)),
        z_(reinterpret_cast<float*>(scores_ + p.scratch_tokens)),
        rough_(z_ + p.scratch_tokens),
        tokens_(reinterpret_cast<TokenId*>(rough_ + p.scratch_tokens)) {}

  TANDEM_DEVICE void Run() const {
    if (leads()) *job_.result = {.bound = kMinusInfinity};
    const uint64_t raw_best = Best(job_.logits);
    RowFault fault = std::isfinite(ValueOf(raw_best)) ? RowFault::kNone : RowFault::kNotFinite;
    if (fault == RowFault::kNone && job_.samples) {
      fault = Sample(raw_best);
    } else if (fault == RowFault::kNone) {
      Report(job_.given, 0);
    }
    SyncBlock();
    if (fault == RowFault::kNone && job_.top_logprobs >= 0) AddLogprobs(ValueOf(raw_best));
    if (leads()) job_.result->fault = fault;
    if (leads() && job_.winner != nullptr) {
      *job_.winner = job_.result->candidates > 0 ? candidates()[0].token : 0;
    }
    SyncBlock();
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

  // Calls body(token, x[token]), with several loads in flight.
  template <class Body>
  TANDEM_DEVICE void Scan(const float* x, Body body) const {
    constexpr int kBatch = 4;
    for (int first = ThreadIndex(); first < vocab_size_; first += kBatch * BlockThreads()) {
      float values[kBatch];
      TANDEM_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int token = first + i * BlockThreads();
        values[i] = token < vocab_size_ ? x[token] : 0;
      }
      TANDEM_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int token = first + i * BlockThreads();
        if (token < vocab_size_) body(token, values[i]);
      }
    }
  }

  template <class Combine>
  TANDEM_DEVICE static uint64_t Reduce(uint64_t value, Combine combine) {
    return BlockReduce(value, combine, Shared<uint64_t>());
  }

  TANDEM_DEVICE uint64_t Best(const float* x) const {
    uint64_t best = 0;
    Scan(x, [&](int token, float value) { best = Max(best, RankOf(value, token)); });
    return Reduce(best, Larger());
  }

  template <class Weight>
  TANDEM_DEVICE uint64_t WeightFrom(const float* x, float floor, Weight weight) const {
    uint64_t sum = 0;
    Scan(x, [&](int /*token*/, float value) { sum += value >= floor ? weight(value) : 0; });
    return Reduce(sum, Plus());
  }

  // Lists in tokens_, in any order, those whose values in `x` are in [low, high). Returns how many.
  TANDEM_DEVICE int Collect(const float* x, float low, float high) const {
    int* count = Shared<int>() + 2 * kMaxWarps;
    if (leads()) *count = 0;
    SyncBlock();
    Scan(x, [&](int token, float value) {
      if (value >= low && value < high) tokens_[AtomicAdd(count, 1)] = token;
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
  TANDEM_DEVICE float FloorBeyond(uint64_t limit, float lowest, Weight weight) const {
    uint64_t above = 0;
    float high = 1;
    for (float step = -3; high > lowest; step = step > -24 ? 2 * step : kKeepAll) {
      const float low = Max(step, lowest);
      const uint64_t through = WeightFrom(z_, low, weight);
      if (through > limit) {
        const int count = Collect(z_, low, high);
        return Bisect(low, high, [&](float floor) {
          uint64_t sum = 0;
          ForEach(count,
                  [&](int i) { sum += z_[tokens_[i]] >= floor ? weight(z_[tokens_[i]]) : 0; });
          return above + Reduce(sum, Plus()) > limit;
        });
      }
      above = through;
      high = low;
    }
    return lowest;
  }

  TANDEM_DEVICE void Scale(const float* x, float max, float temperature) const {
    Scan(x, [&](int token, float value) { z_[token] = (value - max) / temperature; });
    SyncBlock();
  }

  TANDEM_DEVICE void Adjust() const {
    Scan(job_.logits, [&](int token, float value) {
      const bool allowed = job_.mask == nullptr || (job_.mask[token / 32] >> token % 32 & 1) != 0;
      z_[token] = allowed ? value : kMinusInfinity;
    });
    SyncBlock();
    ForEach(job_.bias_count, [&](int i) { z_[job_.biases[i].token] += job_.biases[i].bias; });
    SyncBlock();
    const Penalties& penalties = job_.penalties;
    ForEach(job_.seen_count, [&](int i) {
      float& x = z_[job_.seen[i].token];
      x = Penalize(x, job_.seen[i].count, penalties.repeat, penalties.frequency,
                   penalties.presence);
    });
    SyncBlock();
  }

  TANDEM_DEVICE void Report(TokenId token, float z) const {
    if (!leads()) return;
    job_.result->candidates = 1;
    candidates()[0] = {.token = token, .z = z};
  }

  TANDEM_DEVICE void KeepOnly(TokenId best) const {
    const TokenId token = job_.given >= 0 ? job_.given : best;
    Report(token, token == best ? 0 : kMinusInfinity);
  }

  TANDEM_DEVICE float Floor() const {
    if (job_.mirostat) return MirostatFloor(WeightFrom(z_, kKeepAll, ByMass()), job_.mu);
    float floor = kKeepAll;
    if (job_.top_k > 0 && job_.top_k < vocab_size_) {
      floor = FloorBeyond(job_.top_k - 1, floor, ByCount());
    }
    if (job_.top_p < 1) {
      floor = FloorBeyond(TopPLimit(WeightFrom(z_, floor, ByMass()), job_.top_p), floor, ByMass());
    }
    return Max(floor, job_.min_p_floor);
  }

  TANDEM_DEVICE RowFault Sample(uint64_t best) const {
    const float* x = job_.logits;
    if (job_.mask != nullptr || job_.bias_count > 0 || job_.seen_count > 0) {
      Adjust();
      x = z_;
      best = Best(x);
      if (ValueOf(best) == kMinusInfinity) return RowFault::kNothingAllowed;
      if (!std::isfinite(ValueOf(best))) return RowFault::kNotFinite;
    }
    if (job_.temperature == 0) {
      KeepOnly(TokenOf(best));
      return RowFault::kNone;
    }
    Scale(x, ValueOf(best), job_.temperature);
    const float floor = Floor();
    if (floor > 0) {
      KeepOnly(TokenOf(Best(z_)));
      return RowFault::kNone;
    }
    const uint64_t mass = WeightFrom(z_, floor, ByMass());
    if (leads()) job_.result->lse = LogOfMass(mass);
    if (job_.given >= 0) {
      Report(job_.given, z_[job_.given] >= floor ? z_[job_.given] : kMinusInfinity);
    } else {
      RankContenders(CollectContenders(floor));
    }
    return RowFault::kNone;
  }

  // Lists the kept tokens whose rough scores leave them a chance of being a candidate or the bound.
  TANDEM_DEVICE int CollectContenders(float floor) const {
    float own_best = kMinusInfinity;
    Scan(z_, [&](int token, float z) {
      float score = kMinusInfinity;
      if (z >= floor) score = z + RoughGumbel(Uniform(job_.noise, job_.index, token));
      rough_[token] = score;
      own_best = Max(own_best, score);
    });
    // If so many threads' best scores reach a value, so many tokens' do.
    const bool few = 4 * job_.candidates < BlockThreads();
    const float reached = Bisect(kKeepAll, 64, [&](float score) {
      return (few ? Reduce(own_best >= score ? 1 : 0, Plus())
                  : WeightFrom(rough_, score, ByCount())) > job_.candidates;
    });
    const float margin = 1e-3F + 1e-6F * fabsf(reached);
    return Collect(rough_, fmaxf(reached - margin, kKeepAll), INFINITY);
  }

  TANDEM_DEVICE void RankContenders(int count) const {
    ForEach(count, [&](int i) {
      scores_[i] = z_[tokens_[i]] + Gumbel(job_.noise, job_.index, tokens_[i]);
    });
    SyncBlock();
    ForEach(count, [&](int i) {
      const double score = scores_[i];
      const TokenId token = tokens_[i];
      int better = 0;
      for (int j = 0; j < count && better <= job_.candidates; ++j) {
        better += scores_[j] > score || (scores_[j] == score && tokens_[j] < token) ? 1 : 0;
      }
      if (better < job_.candidates) candidates()[better] = {.token = token, .z = z_[token]};
      if (better == job_.candidates) job_.result->bound = score;
    });
    if (leads()) job_.result->candidates = Min(count, job_.candidates);
  }

  TANDEM_DEVICE void AddLogprobs(float raw_max) const {
    Scale(job_.logits, raw_max, 1);
    const float lse = LogOfMass(WeightFrom(z_, kKeepAll, ByMass()));
    ForEach(job_.result->candidates,
            [&](int i) { candidates()[i].logprob = z_[candidates()[i].token] - lse; });
    if (job_.top_logprobs == 0) return;

    const int count = Collect(z_, FloorBeyond(job_.top_logprobs - 1, kKeepAll, ByCount()), 1);
    const int listed = Min(count, job_.top_logprobs);
    uint64_t last = ~uint64_t{0};
    for (int place = 0; place < listed; ++place) {
      uint64_t next = 0;
      ForEach(count, [&](int i) {
        const uint64_t rank = RankOf(z_[tokens_[i]], tokens_[i]);
        if (rank < last) next = Max(next, rank);
      });
      last = Reduce(next, Larger());
      if (leads()) job_.result->top[place] = {TokenOf(last), ValueOf(last) - lse};
    }
    if (leads()) job_.result->top_count = listed;
  }

  const DeviceJob& job_;
  const int vocab_size_;
  double* const scores_;  // Exact, of the tokens in tokens_.
  float* const z_;
  float* const rough_;  // Every token's score, roughly.
  TokenId* const tokens_;
};

TANDEM_KERNEL(kMaxWarps* kWarpLanes) LogitsKernel(LogitParams p) {
  for (int row = BlockX(); row < p.job_count; row += GridX()) RowBlock(p.jobs[row], p).Run();
}

}  // namespace

void LaunchLogits(Context& context, const LogitParams& params, int blocks) {
  const int warps = std::clamp(params.scratch_tokens / 4096, 2, kMaxWarps);
  Launch(context, LogitsKernel,
         {.x = blocks,
          .threads = warps * kWarpLanes,
          .shared_bytes = kMaxWarps * sizeof(uint64_t) + sizeof(int)},
         params);
}

}  // namespace tandem::cuda
