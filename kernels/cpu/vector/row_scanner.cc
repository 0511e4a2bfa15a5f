#include "kernels/cpu/row_scanner.h"

#include <algorithm>

// Inline, since the library that has this sort for every type takes 7 MB.
#define VQSORT_ONLY_STATIC 1
#include <hwy/contrib/sort/vqsort-inl.h>

#include "kernels/cpu/vector/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::cpu::HWY_NAMESPACE {
namespace {

using WordVector = hn::Vec<Words>;

// Tokens past the end of the row read as masked.
HWY_INLINE Vector At(std::span<const float> x, int token) {
  return LoadUpTo(x.data() + token, static_cast<int>(x.size()) - token, kMinusInfinity);
}

// The top 32 bits of the uniform numbers of the 2 * kLanes tokens from `first` on.
HWY_INLINE void UniformBits(const RowJob& job, int first, WordVector (&bits)[2]) {
  WordVector a = hn::Iota(kWords, first / 2);
  WordVector b = hn::Set(kWords, job.index);
  WordVector c = hn::Set(kWords, job.noise.choice);
  WordVector d = hn::Set(kWords, job.noise.prompt_crc);
  const WordVector a_factor = hn::Set(kWords, kPhiloxMultipliers[0]);
  const WordVector c_factor = hn::Set(kWords, kPhiloxMultipliers[1]);
  auto low_key = static_cast<uint32_t>(job.noise.seed);
  auto high_key = static_cast<uint32_t>(job.noise.seed >> 32);
  TANDEM_UNROLL
  for (int round = 0; round < kPhiloxRounds; ++round) {
    const WordVector next_a = hn::Xor3(hn::MulHigh(c, c_factor), b, hn::Set(kWords, low_key));
    const WordVector next_c = hn::Xor3(hn::MulHigh(a, a_factor), d, hn::Set(kWords, high_key));
    b = hn::Mul(c, c_factor);
    d = hn::Mul(a, a_factor);
    a = next_a;
    c = next_c;
    low_key += kPhiloxKeySteps[0];
    high_key += kPhiloxKeySteps[1];
  }
  bits[0] = hn::InterleaveWholeLower(kWords, b, d);
  bits[1] = hn::InterleaveWholeUpper(kWords, b, d);
}

class Scanner : public RowScanner {
 public:
  float Max(std::span<const float> x) const override {
    Vector maxima = Splat(kMinusInfinity);
    auto has_nan = hn::MaskFalse(kFloats);
    for (int token = 0; token < x.size(); token += kLanes) {
      const Vector values = At(x, token);
      maxima = hn::Max(maxima, values);
      has_nan = hn::Or(has_nan, hn::IsNaN(values));
    }
    return hn::AllFalse(kFloats, has_nan) ? hn::ReduceMax(kFloats, maxima) : NAN;
  }

  TokenId Find(std::span<const float> x, float value) const override {
    for (int token = 0;; token += kLanes) {
      const intptr_t lane = hn::FindFirstTrue(kFloats, hn::Eq(At(x, token), Splat(value)));
      if (lane >= 0) return token + lane;
    }
  }

  void ApplyMask(std::span<float> x, std::span<const uint32_t> mask) const override {
    const WordVector lane_bits = hn::Shl(hn::Set(kWords, 1), hn::Iota(kWords, 0));
    for (int token = 0; token < x.size(); token += kLanes) {
      const WordVector word = hn::Set(kWords, mask[token / 32] >> (token % 32));
      const auto allowed = hn::RebindMask(kFloats, hn::TestBit(word, lane_bits));
      StoreUpTo(hn::IfThenElse(allowed, At(x, token), Splat(kMinusInfinity)), &x[token],
                x.size() - token);
    }
  }

  void Scale(std::span<const float> x, float max, float temperature, float* z) const override {
    for (int token = 0; token < x.size(); token += kLanes) {
      const Vector below_max = hn::Sub(At(x, token), Splat(max));
      StoreUpTo(temperature == 1 ? below_max : hn::Div(below_max, Splat(temperature)), z + token,
                x.size() - token);
    }
  }

  uint64_t MassFrom(std::span<const float> z, float floor) const override {
    // Doubles add this many integers up to 2^40 exactly.
    constexpr int kExactTerms = 4096;
    const hn::Repartition<double, Floats> doubles;
    uint64_t mass = 0;
    for (int first = 0; first < z.size(); first += kExactTerms) {
      auto sums = hn::Zero(doubles);
      for (int token = first; token < std::min<int>(z.size(), first + kExactTerms);
           token += kLanes) {
        const Vector values = At(z, token);
        const auto kept = hn::Ge(values, Splat(floor));
        if (hn::AllFalse(kFloats, kept)) continue;
        const Vector masses =
            hn::IfThenElseZero(kept, hn::Round(hn::Mul(Exp(values), Splat(kMassScale))));
        sums = hn::Add(sums, hn::Add(hn::PromoteLowerTo(doubles, masses),
                                     hn::PromoteUpperTo(doubles, masses)));
      }
      mass += static_cast<uint64_t>(hn::ReduceSum(doubles, sums));
    }
    return mass;
  }

  void SortedFrom(std::span<const float> z, float floor,
                  std::vector<float>& values) const override {
    Collect(z, floor, values, [&](int token) HWY_ATTR { return At(z, token); });
    hn::VQSortStatic(values.data(), values.size(), hwy::SortDescending());
  }

  void TokensFrom(std::span<const float> z, float floor,
                  std::vector<TokenId>& tokens) const override {
    Collect(z, floor, tokens,
            [](int token) HWY_ATTR { return hn::Iota(hn::Rebind<TokenId, Floats>(), token); });
  }

  // The noise is at most -ln(u), and the bits of a float are a straight-line lower bound on its
  // logarithm. The few tokens that could pass the threshold on that bound are scored exactly.
  void OfferFrom(std::span<const float> z, TokenId start, float floor, const RowJob& job,
                 CandidateList& list) const override {
    constexpr float kLn2 = 0.6931472F;
    constexpr float kMargin = 0.01F;
    const hn::RebindToSigned<Floats> integers;
    float threshold = hwy::LowestValue<float>();
    for (int first = start; first < z.size(); first += 2 * kLanes) {
      if (hn::AllFalse(kFloats,
                       hn::Ge(hn::Max(At(z, first), At(z, first + kLanes)), Splat(floor)))) {
        continue;
      }
      WordVector bits[2];
      UniformBits(job, first, bits);
      for (int half = 0; half < 2; ++half) {
        const int token = first + half * kLanes;
        const Vector values = At(z, token);
        const Vector scaled_u =  // Times 2^24, rounded down.
            hn::ConvertTo(kFloats, hn::BitCast(integers, hn::ShiftRight<8>(bits[half])));
        const Vector most_noise =
            hn::NegMulAdd(hn::ConvertTo(kFloats, hn::BitCast(integers, scaled_u)),
                          Splat(kLn2 * 0x1p-23F), Splat((127 + 24) * kLn2 + kMargin));
        const auto hopeful = hn::And(hn::Ge(values, Splat(floor)),
                                     hn::Ge(hn::Add(values, most_noise), Splat(threshold)));
        for (uint64_t lanes = hn::BitsFromMask(kFloats, hopeful); lanes != 0; lanes &= lanes - 1) {
          const int id = token + hwy::Num0BitsBelowLS1Bit_Nonzero64(lanes);
          list.Offer(id, z[id]);
          threshold = std::max<double>(list.threshold(), hwy::LowestValue<float>());
        }
      }
    }
  }

 private:
  // Keeps the lanes of items(token) whose tokens are at or above `floor`.
  template <class Item, class Items>
  static void Collect(std::span<const float> z, float floor, std::vector<Item>& out, Items items) {
    const hn::Rebind<Item, Floats> tag;
    size_t count = 0;
    for (int token = 0; token < z.size(); token += kLanes) {
      const auto kept = hn::Ge(At(z, token), Splat(floor));
      if (hn::AllFalse(kFloats, kept)) continue;
      if (out.size() < count + kLanes) out.resize(2 * count + kLanes);
      // Compressing straight to memory is very slow on some processors.
      hn::StoreU(hn::Compress(items(token), hn::RebindMask(tag, kept)), tag, &out[count]);
      count += hn::CountTrue(kFloats, kept);
    }
    out.resize(count);
  }
};

}  // namespace

const RowScanner* ScannerForTarget() {
  static const Scanner scanner;
  return &scanner;
}

}  // namespace tandem::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::cpu {

HWY_EXPORT(ScannerForTarget);

const RowScanner& VectorRowScanner() { return *HWY_DYNAMIC_DISPATCH(ScannerForTarget)(); }

}  // namespace tandem::cpu
#endif
