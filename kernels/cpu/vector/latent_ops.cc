#include "kernels/ops/latent_attention.h"

#include <algorithm>

#include "absl/log/check.h"
#include "kernels/cpu/context.h"
#include "kernels/cpu/latent_kernels.h"
#include "kernels/formats/float8.h"

#include "kernels/cpu/vector/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::cpu::HWY_NAMESPACE {

void NormalizeHead(const float* in, const float* weight, const float* bias, int count,
                   float epsilon, float* out) {
  float mean = 0;
  if (bias != nullptr) {
    const auto add = [&](int i, Vector sums)
                         HWY_ATTR { return hn::Add(sums, LoadUpTo(in + i, count - i)); };
    mean = SumAcrossLanes(0, count, add) / count;
  }
  const auto centred = [&](int i) HWY_ATTR {
    return hn::Sub(LoadUpTo(in + i, count - i, mean), Splat(mean));
  };
  const float squares = SumAcrossLanes(0, count, [&](int i, Vector sums) HWY_ATTR {
    return hn::MulAdd(centred(i), centred(i), sums);
  });
  const Vector scale = Splat(1 / std::sqrt(squares / count + epsilon));
  for (int i = 0; i < count; i += kLanes) {
    Vector x = hn::Mul(centred(i), scale);
    if (weight != nullptr) x = hn::Mul(x, LoadUpTo(weight + i, count - i));
    if (bias != nullptr) x = hn::Add(x, LoadUpTo(bias + i, count - i));
    StoreUpTo(x, out + i, count - i);
  }
}

void GateHead(const float* gates, int count, float* values) {
  for (int i = 0; i < count; i += kLanes) {
    const Vector divisor = hn::Add(Splat(1), Exp(hn::Neg(LoadUpTo(gates + i, count - i))));
    StoreUpTo(hn::Div(LoadUpTo(values + i, count - i), divisor), values + i, count - i);
  }
}

}  // namespace tandem::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::cpu {

HWY_EXPORT(NormalizeHead);
HWY_EXPORT(GateHead);

namespace {

class CpuLatentOps : public LatentOps {
 public:
  explicit CpuLatentOps(Context& context)
      : context_(context), pass_{context.precision, context.pool} {}

  void Normalize(Heads in, Tensor weight, Tensor bias, float epsilon, Heads out) override {
    ForEachHead(in, [&](int row, int head) {
      HWY_DYNAMIC_DISPATCH(NormalizeHead)
      (in.at(row, head), weight.data, bias.data, in.width, epsilon, out.at(row, head));
    });
  }

  void Rotate(Heads in, Tensor rotation, Pairing pairing, Heads out) override {
    ForEachHead(in, [&](int row, int head) {
      const float* turns = rotation.data != nullptr ? rotation.row(row) : nullptr;
      for (int pair = 0; pair < in.width / 2; ++pair) {
        RotatePair(in.at(row, head), turns, pairing, in.width / 2, pair, out.at(row, head));
      }
    });
  }

  void Gate(Heads gates, Heads values) override {
    ForEachHead(values, [&](int row, int head) {
      HWY_DYNAMIC_DISPATCH(GateHead)(gates.at(row, head), values.width, values.at(row, head));
    });
  }

  size_t BytesPerPage(const EntryCache& cache) const override {
    return cache.BytesPerPage(context_.precision == Precision::kFloat32 ? 4 : 2);
  }

  void Store(Heads entries, const EntryCache& cache) override {
    const std::vector<RowPlace>& places = CurrentPass().places;
    ForEachHead(entries, [&](int row, int /*head*/) {
      const auto [pages, position] = places[row];
      if (!cache.EndsAt(position)) return;
      const int entry = position / cache.ratio;
      const std::span<const float> values(entries.at(row, 0), cache.width);
      if (cache.fp8) {
        auto* codes = cache.Find<std::byte>(pages, entry);
        *reinterpret_cast<float*>(codes + cache.scale_offset()) =
            RoundToFloat8(values.data(), cache.width, codes);
      } else if (context_.precision == Precision::kFloat32) {
        std::ranges::copy(values, cache.Find<float>(pages, entry));
      } else {
        std::ranges::transform(values, cache.Find<hwy::bfloat16_t>(pages, entry),
                               [](float value) { return hwy::BF16FromF32(value); });
      }
    });
  }

  void LoadPrevious(const EntryCache& cache, Tensor out) override {
    const std::vector<RowPlace>& places = CurrentPass().places;
    ForEachHead(Heads::Of(out), [&](int row, int /*head*/) {
      const auto [pages, position] = places[row];
      if (position == 0) {
        std::fill_n(out.row(row), cache.width, 0.0F);
      } else if (context_.precision == Precision::kFloat32) {
        std::copy_n(cache.Find<float>(pages, position - 1), cache.width, out.row(row));
      } else {
        const auto* entry = cache.Find<hwy::bfloat16_t>(pages, position - 1);
        std::transform(entry, entry + cache.width, out.row(row),
                       [](hwy::bfloat16_t value) { return hwy::F32FromBF16(value); });
      }
    });
  }

  void Select(Heads queries, Heads weights, const EntryCache& keys, Selection out) override {
    CHECK_LE(keys.width, kMaxEntryWidth);
    SelectEntries(queries, weights, keys, out, CurrentPass());
  }

  void Attend(const LatentAttendArgs& args) override {
    CHECK_LE(args.cache.width, kMaxEntryWidth);
    AttendToEntries(args, CurrentPass());
  }

 private:
  void ForEachHead(Heads heads, absl::FunctionRef<void(int row, int head)> body) {
    constexpr int kTaskValues = 16 << 10;
    context_.pool.RunGrouped(heads.tensor.rows * heads.count, kTaskValues / (heads.width + 1) + 1,
                             [&](int i) { body(i / heads.count, i % heads.count); });
  }

  LatentPass& CurrentPass() {
    pass_.places.clear();
    for (const RowRange& range : context_.ranges) {
      for (int i = 0; i < range.rows; ++i) {
        pass_.places.push_back({range.pages.data(), range.first_position + i});
      }
    }
    return pass_;
  }

  Context& context_;
  LatentPass pass_;
};

}  // namespace

std::shared_ptr<LatentOps> NewLatentOps(Context& context) {
  return std::make_shared<CpuLatentOps>(context);
}

}  // namespace tandem::cpu
#endif
