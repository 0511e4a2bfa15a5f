#include "kernels/ops/latent_attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/kernels/plain/context.h"

namespace tandem::plain {
namespace {

template <class Body>
void ForEachHead(Heads heads, Body body) {
  for (int row = 0; row < heads.tensor.rows; ++row) {
    for (int head = 0; head < heads.count; ++head) body(row, head);
  }
}

EntryCache AsFloats(EntryCache cache) {
  cache.fp8 = false;
  return cache;
}

class PlainLatentOps : public LatentOps {
 public:
  explicit PlainLatentOps(Context& context) : context_(context) {}

  void Normalize(Heads in, Tensor weight, Tensor bias, float epsilon, Heads out) override {
    ForEachHead(in, [&](int row, int head) {
      std::vector<double> x(in.at(row, head), in.at(row, head) + in.width);
      const double mean = std::accumulate(x.begin(), x.end(), 0.0) / in.width;
      for (double& value : x) value -= bias.data != nullptr ? mean : 0;
      const double variance = std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / in.width;
      for (int i = 0; i < in.width; ++i) {
        out.at(row, head)[i] =
            x[i] / std::sqrt(variance + epsilon) * (weight.data != nullptr ? weight.data[i] : 1) +
            (bias.data != nullptr ? bias.data[i] : 0);
      }
    });
  }

  void Rotate(Heads in, Tensor rotation, Pairing pairing, Heads out) override {
    const int half = in.width / 2;
    ForEachHead(in, [&](int row, int head) {
      const std::vector<double> x(in.at(row, head), in.at(row, head) + in.width);
      for (int i = 0; i < half; ++i) {
        const auto [a, b] =
            pairing == Pairing::kAdjacent ? std::pair(2 * i, 2 * i + 1) : std::pair(i, i + half);
        const double cosine = rotation.data != nullptr ? rotation.row(row)[i] : 1;
        const double sine = rotation.data != nullptr ? rotation.row(row)[half + i] : 0;
        out.at(row, head)[a] = x[a] * cosine - x[b] * sine;
        out.at(row, head)[b] = x[a] * sine + x[b] * cosine;
      }
    });
  }

  void Gate(Heads gates, Heads values) override {
    ForEachHead(values, [&](int row, int head) {
      for (int i = 0; i < values.width; ++i) {
        values.at(row, head)[i] /= 1 + std::exp(-double{gates.at(row, head)[i]});
      }
    });
  }

  size_t BytesPerPage(const EntryCache& cache) const override {
    return AsFloats(cache).BytesPerPage(sizeof(float));
  }

  void Store(Heads entries, const EntryCache& cache) override {
    ForEachHead(entries, [&](int row, int /*head*/) {
      const int position = context_.places[row].position;
      if (!cache.EndsAt(position)) return;
      float* entry = Entry(cache, row, position / cache.ratio);
      std::copy_n(entries.at(row, 0), cache.width, entry);
      if (cache.fp8) RoundAsCached(std::span(entry, cache.width));
    });
  }

  void LoadPrevious(const EntryCache& cache, Tensor out) override {
    for (int row = 0; row < out.rows; ++row) {
      const int position = context_.places[row].position;
      for (int i = 0; i < cache.width; ++i) {
        out.row(row)[i] = position == 0 ? 0 : Entry(cache, row, position - 1)[i];
      }
    }
  }

  void Select(Heads queries, Heads weights, const EntryCache& keys, Selection out) override {
    for (int row = 0; row < queries.tensor.rows; ++row) {
      std::vector<double> scores(keys.Visible(context_.places[row].position));
      for (int key = 0; key < scores.size(); ++key) {
        for (int head = 0; head < queries.count; ++head) {
          const double product = Dot(queries.at(row, head), Entry(keys, row, key), keys.width);
          scores[key] += weights.at(row, 0)[head] * std::max(0.0, product);
        }
      }
      std::vector<int32_t> order(scores.size());
      std::iota(order.begin(), order.end(), 0);
      std::ranges::sort(order, {}, [&](int key) { return std::pair(-scores[key], key); });
      order.resize(std::min<size_t>(order.size(), out.most));
      std::ranges::sort(order);
      std::ranges::copy(order, out.row(row));
    }
  }

  void Attend(const LatentAttendArgs& args) override {
    ForEachHead(args.queries, [&](int row, int head) {
      std::vector<double> sums(args.out.width);
      double total = args.sinks.data != nullptr ? std::exp(args.sinks.data[head]) : 0;
      std::vector<float> query;
      for (const Heads& part : {args.queries, args.query_ends}) {
        query.insert(query.end(), part.at(row, head), part.at(row, head) + part.width);
      }
      const auto add = [&](const float* entry) {
        if (entry == nullptr) return;
        const double weight = std::exp(args.scale * Dot(query.data(), entry, args.cache.width));
        for (int i = 0; i < args.out.width; ++i) sums[i] += weight * entry[i];
        total += weight;
      };
      for (int i = 0; i < args.listed.count; ++i) {
        add(static_cast<const float*>(args.listed.addresses[row * args.listed.count + i]));
      }
      const int visible = args.cache.Visible(context_.places[row].position);
      const bool all = args.selection.entries == nullptr;
      for (int i = 0; i < (all ? visible : std::min(visible, args.selection.most)); ++i) {
        add(Entry(args.cache, row, all ? i : args.selection.row(row)[i]));
      }
      for (int i = 0; i < args.out.width; ++i) args.out.at(row, head)[i] = sums[i] / total;
    });
  }

 private:
  float* Entry(const EntryCache& cache, int row, int entry) const {
    return AsFloats(cache).Find<float>(context_.places[row].pages.data(), entry);
  }

  Context& context_;
};

}  // namespace

std::shared_ptr<LatentOps> NewLatentOps(Context& context) {
  return std::make_shared<PlainLatentOps>(context);
}

}  // namespace tandem::plain
