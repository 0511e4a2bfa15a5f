#include "kernels/ops/hyper_connections.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/kernels/plain/context.h"

namespace tandem::plain {
namespace {

using Doubles = std::vector<double>;

void Softmax(std::span<double> values) {
  const double largest = std::ranges::max(values);
  for (double& value : values) value = std::exp(value - largest);
  const double sum = std::accumulate(values.begin(), values.end(), 0.0);
  for (double& value : values) value /= sum;
}

void Balance(std::span<double> matrix, int n, bool columns, double epsilon) {
  const auto line = [&](int k) { return columns ? k % n : k / n; };
  Doubles sums(n, epsilon);
  for (int k = 0; k < n * n; ++k) sums[line(k)] += matrix[k];
  for (int k = 0; k < n * n; ++k) matrix[k] /= sums[line(k)];
}

class PlainHyperOps : public HyperOps {
 public:
  explicit PlainHyperOps(Context& context) : context_(context) {}

  void Collapse(const StreamMixing& mixing, Tensor streams, Tensor products, Tensor routes,
                Tensor out) override {
    const int n = mixing.streams;
    for (int row = 0; row < out.rows; ++row) {
      const float* x = streams.row(row);
      const double rms =
          std::sqrt(Dot(x, x, streams.columns) / streams.columns + mixing.norm_epsilon);
      Doubles m(mixing.base.columns);
      for (int k = 0; k < products.columns; ++k) m[k % m.size()] += products.row(row)[k] / rms;
      for (int k = 0; k < mixing.base.columns; ++k) {
        m[k] = m[k] * mixing.scale.data[(k >= n) + (k >= 2 * n)] + mixing.base.data[k];
      }
      for (int column = 0; column < out.columns; ++column) {
        double sum = 0;
        for (int i = 0; i < n; ++i) {
          sum += (1 / (1 + std::exp(-m[i])) + mixing.epsilon) * x[i * out.columns + column];
        }
        out.row(row)[column] = sum;
      }
      if (routes.data == nullptr) continue;

      for (int j = n; j < 2 * n; ++j) m[j] = 2 / (1 + std::exp(-m[j]));
      const std::span matrix = std::span(m).subspan(2 * n);
      for (int i = 0; i < n; ++i) Softmax(matrix.subspan(i * n, n));
      for (double& value : matrix) value += mixing.epsilon;
      for (int turn = 1; turn < 2 * mixing.iterations; ++turn) {
        Balance(matrix, n, /*columns=*/turn % 2 == 1, mixing.epsilon);
      }
      std::copy(m.begin() + n, m.end(), routes.row(row));
    }
  }

  void Expand(Tensor y, Tensor routes, Tensor streams) override {
    const int n = streams.columns / y.columns;
    for (int row = 0; row < y.rows; ++row) {
      const Doubles before(streams.row(row), streams.row(row + 1));
      for (int at = 0; at < streams.columns; ++at) {
        const int j = at / y.columns;
        const int column = at % y.columns;
        double sum = double{routes.row(row)[j]} * y.row(row)[column];
        for (int i = 0; i < n; ++i) {
          sum += routes.row(row)[n + i * n + j] * before[i * y.columns + column];
        }
        streams.row(row)[at] = sum;
      }
    }
  }

  size_t BytesPerSlot(const Ring& ring) const override { return ring.Bytes(Precision::kFloat32); }

  void Remember(Tensor rows, const Ring& ring) override {
    for (const RowRange& range : context_.ranges) {
      for (int i = 0; i < range.rows - range.held_rows; ++i) {
        std::copy_n(rows.row(range.first_row + i), ring.width,
                    ring.Find<float>(range.slot, range.first_position + i));
      }
    }
  }

  void ListWindow(Tensor keys, const Ring& ring, Tensor copies, const void** addresses) override {
    std::copy_n(keys.data, keys.size(), copies.data);
    for (const RowRange& range : context_.ranges) {
      for (int i = 0; i < range.rows; ++i) {
        const int last = range.first_position + (ring.block > 0 ? range.rows - 1 : i);
        for (int back = ring.span + ring.block - 1; back >= 0; --back) {
          *addresses++ = Locate(range, last - back, copies, ring);
        }
      }
    }
  }

  void Pool(const Pooling& pooling, Tensor tokens, const Ring& ring, Tensor out) override {
    std::fill_n(out.data, out.size(), 0.0F);
    for (const RowRange& range : context_.ranges) {
      for (int i = 0; i < range.rows; ++i) {
        const int end = range.first_position + i + 1;
        if (end % pooling.ratio != 0) continue;
        for (int column = 0; column < out.columns; ++column) {
          Doubles values;
          Doubles gates;
          const auto add_run = [&](int first, int at) {
            for (int place = 0; place < pooling.ratio; ++place) {
              const float* token = Locate(range, first + place, tokens, ring);
              values.push_back(token[at]);
              gates.push_back(token[tokens.columns / 2 + at] + pooling.gate_bias.row(place)[at]);
            }
          };
          add_run(end - pooling.ratio, pooling.overlap ? out.columns + column : column);
          if (pooling.overlap && end > pooling.ratio) add_run(end - 2 * pooling.ratio, column);
          Softmax(gates);
          out.row(range.first_row + i)[column] =
              std::inner_product(values.begin(), values.end(), gates.begin(), 0.0);
        }
      }
    }
  }

 private:
  static const float* Locate(const RowRange& range, int position, Tensor rows, const Ring& ring) {
    if (position < 0) return nullptr;
    if (position < range.first_position) return ring.Find<float>(range.slot, position);
    return rows.row(range.first_row + position - range.first_position);
  }

  Context& context_;
};

}  // namespace

std::shared_ptr<HyperOps> NewHyperOps(Context& context) {
  return std::make_shared<PlainHyperOps>(context);
}

}  // namespace tandem::plain
