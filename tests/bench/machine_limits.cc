// Usage: machine_limits THREADS. Prints, as JSON, the best read bandwidth and arithmetic rates
// seen.

#include <hwy/nanobenchmark.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <iostream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "kernels/cpu/arena.h"
#include "kernels/cpu/thread_pool.h"
#include "tests/status_helpers.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tests/bench/machine_limits.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/vector/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::cpu::HWY_NAMESPACE {
namespace {

constexpr int kChains = 12;
constexpr int kRounds = 4'000'000;

void Keep(Vector values) {
  [[maybe_unused]] const volatile float sink = hn::ReduceSum(kFloats, values);
}

// Returns the number of steps, counting each lane.
template <class Step>
double Repeat(Step step) {
  Vector sums[kChains];
  TANDEM_UNROLL
  for (int i = 0; i < kChains; ++i) sums[i] = Splat(i * hwy::Unpredictable1());
  for (int round = 0; round < kRounds; ++round) {
    TANDEM_UNROLL
    for (Vector& sum : sums) sum = step(sum);
  }
  TANDEM_UNROLL
  for (const Vector& sum : sums) Keep(sum);
  return double{kRounds} * kChains * kLanes;
}

}  // namespace

// Each of these returns the work that it did.
template <size_t kStreams>
double ReadInStreams(const float* data, size_t count) {
  Vector sums[kStreams];
  for (Vector& sum : sums) sum = hn::Zero(kFloats);
  for (size_t i = 0; i < count / kStreams; i += kLanes) {
    TANDEM_UNROLL
    for (size_t stream = 0; stream < kStreams; ++stream) {
      const float* at = data + stream * (count / kStreams) + i;
      __builtin_prefetch(at + 512, 0, 2);
      sums[stream] = hn::Or(sums[stream], Widen(at));
    }
  }
  for (const Vector& sum : sums) Keep(sum);
  return count * sizeof(float);
}

double ReadBytes(const float* data, size_t count, bool one_stream) {
  return one_stream ? ReadInStreams<1>(data, count) : ReadInStreams<4>(data, count);
}

double FmaFlops() {
  const Vector x = Splat(0.5F * hwy::Unpredictable1());
  return 2 * Repeat([x](Vector sum) HWY_ATTR { return hn::MulAdd(sum, x, x); });
}

double DotFlops() {
#if HWY_NATIVE_DOT_BF16
  const auto x =
      hn::BitCast(hn::Repartition<hwy::bfloat16_t, Floats>(), Splat(hwy::Unpredictable1()));
  return 4 * Repeat([x](Vector sum) HWY_ATTR {
           Vector unused = hn::Zero(kFloats);
           return hn::ReorderWidenMulAccumulate(kFloats, x, x, sum, unused);
         });
#else
  return 0;
#endif
}

}  // namespace tandem::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::cpu {
namespace {

HWY_EXPORT(ReadBytes);
HWY_EXPORT(FmaFlops);
HWY_EXPORT(DotFlops);

constexpr size_t kBytes = size_t{1} << 30;
constexpr int kTrials = 12;

double BestRate(ThreadPool& pool, absl::FunctionRef<double(int)> work) {
  double best = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    std::atomic<double> total = 0;
    const auto start = std::chrono::steady_clock::now();
    pool.Run(pool.threads(), [&](int thread) { total += work(thread); });
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    best = std::max(best, total / elapsed.count());
  }
  return best;
}

void Report(int threads) {
  ThreadPool pool(threads);
  const std::unique_ptr<Buffer> buffer = Must(Arena().Allocate(kBytes));
  std::memset(buffer->data(), 1, kBytes);
  const Tensor shares = buffer->View(threads, kBytes / sizeof(float) / threads / 64 * 64);
  // Some processors read one stream faster, and some several.
  const auto read_rate = [&](bool one_stream) {
    return BestRate(pool, [&](int i) {
      return HWY_DYNAMIC_DISPATCH(ReadBytes)(shares.row(i), shares.columns, one_stream);
    });
  };
  std::cout << absl::StrFormat(
      "{\"read_bytes\": %.0f, \"fma_flops\": %.0f, \"dot_flops\": %.0f}\n",
      std::max(read_rate(/*one_stream=*/true), read_rate(/*one_stream=*/false)),
      BestRate(pool, [](int) { return HWY_DYNAMIC_DISPATCH(FmaFlops)(); }),
      BestRate(pool, [](int) { return HWY_DYNAMIC_DISPATCH(DotFlops)(); }));
}

}  // namespace
}  // namespace tandem::cpu

int main(int argc, char** argv) {
  int threads = 0;
  if (argc != 2 || !absl::SimpleAtoi(argv[1], &threads) || threads < 1) {
    std::cerr << "usage: machine_limits THREADS\n";
    return 2;
  }
  tandem::cpu::Report(threads);
}
#endif
