#include "kernels/ops/hyper_connections.h"

#include <hwy/base.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "kernels/cpu/context.h"
#include "kernels/cpu/hyper_kernels.h"
#include "proto/sampling/portable_math.h"

namespace tandem::cpu {
namespace {

// A row of streams is several times as wide as other rows.
constexpr int kStreamGrain = kRowGrain / kMaxStreams;

float Sigmoid(float x) { return 1 / (1 + portable::ExpFloat(-x)); }

// Divides each of the n lines of `matrix` by its sum plus epsilon. Line a holds
// matrix[a * line_stride + b * stride] for each b.
void Balance(float* matrix, int n, int line_stride, int stride, float epsilon) {
  for (int a = 0; a < n; ++a, matrix += line_stride) {
    float sum = 0;
    for (int b = 0; b < n; ++b) sum += matrix[b * stride];
    for (int b = 0; b < n; ++b) matrix[b * stride] /= sum + epsilon;
  }
}

// Turns logits [n, n] into a nearly doubly stochastic matrix.
void Sinkhorn(const StreamMixing& mixing, float* matrix) {
  const int n = mixing.streams;
  for (float* row = matrix; row < matrix + n * n; row += n) {
    const float largest = *std::max_element(row, row + n);
    for (int j = 0; j < n; ++j) row[j] = portable::ExpFloat(row[j] - largest);
  }
  Balance(matrix, n, n, 1, 0);
  for (int k = 0; k < n * n; ++k) matrix[k] += mixing.epsilon;
  for (int iteration = 0; iteration < mixing.iterations; ++iteration) {
    if (iteration > 0) Balance(matrix, n, n, 1, mixing.epsilon);
    Balance(matrix, n, 1, n, mixing.epsilon);
  }
}

class CpuHyperOps : public HyperOps {
 public:
  explicit CpuHyperOps(Context& context) : context_(context) {}

  void Collapse(const StreamMixing& mixing, Tensor streams, Tensor products, Tensor routes,
                Tensor out) override {
    const int n = mixing.streams;
    context_.pool.RunGrouped(out.rows, kStreamGrain, [&](int row) {
      const float squares = SumOfSquares(streams.row(row), streams.columns);
      const float norm = 1 / std::sqrt(squares / streams.columns + mixing.norm_epsilon);
      const auto logit = [&](int k) {
        float sum = 0;
        for (int at = k; at < products.columns; at += mixing.base.columns) {
          sum += products.row(row)[at];
        }
        return sum * norm * mixing.scale.data[std::min(k / n, 2)] + mixing.base.data[k];
      };
      std::array<float, kMaxStreams> pre;
      for (int i = 0; i < n; ++i) pre[i] = Sigmoid(logit(i)) + mixing.epsilon;
      CollapseRow(pre.data(), streams.row(row), n, out.columns, out.row(row));
      if (routes.data == nullptr) return;
      float* post = routes.row(row);
      for (int j = 0; j < n; ++j) post[j] = 2 * Sigmoid(logit(n + j));
      for (int k = 0; k < n * n; ++k) post[n + k] = logit(2 * n + k);
      Sinkhorn(mixing, post + n);
    });
  }

  void Expand(Tensor y, Tensor routes, Tensor streams) override {
    context_.pool.RunGrouped(y.rows, kStreamGrain, [&](int row) {
      ExpandRow(y.row(row), routes.row(row), streams.columns / y.columns, y.columns,
                streams.row(row));
    });
  }

  size_t BytesPerSlot(const Ring& ring) const override { return ring.Bytes(context_.precision); }

  void Remember(Tensor rows, const Ring& ring) override {
    if (ring.IsFloat32(context_.precision)) return RememberAs<float>(rows, ring);
    RememberAs<hwy::bfloat16_t>(rows, ring);
  }

  void ListWindow(Tensor keys, const Ring& ring, Tensor copies, const void** addresses) override {
    if (ring.IsFloat32(context_.precision)) return ListWindowAs(keys, ring, copies.data, addresses);
    ListWindowAs(keys, ring, reinterpret_cast<hwy::bfloat16_t*>(copies.data), addresses);
  }

  void Pool(const Pooling& pooling, Tensor tokens, const Ring& ring, Tensor out) override {
    const int gates = tokens.columns / 2;
    ForEachRow(out.rows, [&](int row, const RowRange& range, int position) {
      if ((position + 1) % pooling.ratio != 0) {
        std::fill_n(out.row(row), out.columns, 0.0F);
        return;
      }
      thread_local std::vector<PooledToken> pooled;
      pooled.clear();
      for (int at = std::max(0, position + 1 - pooling.span()); at <= position; ++at) {
        const float* token = at < range.first_position ? ring.Find<float>(range.slot, at)
                                                       : tokens.row(row + at - position);
        const int half = pooling.overlap && position - at < pooling.ratio ? out.columns : 0;
        pooled.push_back(
            {token + half, token + gates + half, pooling.gate_bias.row(at % pooling.ratio) + half});
      }
      PoolRow(pooled, out.columns, out.row(row));
    });
  }

 private:
  // Calls body(row, its range, its position).
  template <class Body>
  void ForEachRow(int rows, const Body& body) {
    context_.pool.RunGrouped(rows, kRowGrain, [&](int row) {
      const RowRange& range =
          *(std::ranges::upper_bound(context_.ranges, row, {}, &RowRange::first_row) - 1);
      body(row, range, range.first_position + row - range.first_row);
    });
  }

  template <class Element>
  static void Narrow(const float* values, int count, Element* to) {
    for (int i = 0; i < count; ++i) to[i] = hwy::ConvertScalarTo<Element>(values[i]);
  }

  template <class Element>
  void RememberAs(Tensor rows, const Ring& ring) {
    ForEachRow(rows.rows, [&](int row, const RowRange& range, int position) {
      const int end = range.first_position + range.rows - range.held_rows;
      if (position >= end || position < end - ring.span) return;
      Narrow(rows.row(row), ring.width, ring.Find<Element>(range.slot, position));
    });
  }

  template <class Element>
  void ListWindowAs(Tensor keys, const Ring& ring, Element* copies, const void** addresses) {
    ForEachRow(keys.rows, [&](int row, const RowRange& range, int position) {
      Element* own = copies + static_cast<size_t>(row) * ring.width;
      Narrow(keys.row(row), ring.width, own);
      const void** list = addresses + static_cast<size_t>(row) * ring.listed();
      const int last = ring.LastListed(range.first_position, position);
      for (int at = last + 1 - ring.listed(); at <= last; ++at, ++list) {
        if (at >= range.first_position) {
          *list = own + static_cast<ptrdiff_t>(at - position) * ring.width;
        } else {
          *list = at < 0 ? nullptr : ring.Find<Element>(range.slot, at);
        }
      }
    });
  }

  Context& context_;
};

}  // namespace

std::shared_ptr<HyperOps> NewHyperOps(Context& context) {
  return std::make_shared<CpuHyperOps>(context);
}

}  // namespace tandem::cpu
