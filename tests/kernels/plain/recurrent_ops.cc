#include "kernels/ops/delta_attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/kernels/plain/context.h"

namespace tandem::plain {
namespace {

using Doubles = std::vector<double>;

double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

double SumOfSquares(std::span<const double> x) {
  return std::inner_product(x.begin(), x.end(), x.begin(), 0.0);
}

// A slot holds the last `taps` rows of qkv, oldest first, and then the heads' matrices.
size_t StateValues(const DeltaShape& shape) {
  return shape.taps * shape.channels() + shape.value_columns() * shape.key_dim;
}

Doubles Convolve(const DeltaArgs& args, int row, double* window) {
  const int channels = args.shape.channels();
  std::shift_left(window, window + args.shape.taps * channels, channels);
  std::copy_n(args.qkv.row(row), channels, window + (args.shape.taps - 1) * channels);
  Doubles mixed(channels);
  for (int i = 0; i < args.shape.taps * channels; ++i) {
    mixed[i % channels] += args.convolution.data[i] * window[i];
  }
  for (double& x : mixed) x *= Sigmoid(x);
  return mixed;
}

double Decay(const DeltaArgs& args, int row, int head, int channel) {
  const int column = args.shape.decay_by_channel ? head * args.shape.key_dim + channel : head;
  const double z = double{args.decay.row(row)[column]} + args.decay_bias.data[column];
  const double rate = args.decay_rate.data[head];
  return std::exp(args.lower_bound < 0 ? args.lower_bound * Sigmoid(rate * z)
                                       : -rate * std::log1p(std::exp(z)));
}

// Updates the head's matrix, which is kept transposed, and returns S^T q.
Doubles Step(const DeltaArgs& args, int row, int head, const Doubles& mixed, double* matrix) {
  const DeltaShape& shape = args.shape;
  const int dim = shape.key_dim;
  const double* q = &mixed[head / (shape.value_heads / shape.key_heads) * dim];
  const double* k = q + shape.key_columns();
  const double* v = &mixed[2 * shape.key_columns() + head * shape.value_dim];
  const double q_length = std::sqrt((SumOfSquares({q, q + dim}) + kUnitLengthEpsilon) * dim);
  const double k_length = std::sqrt(SumOfSquares({k, k + dim}) + kUnitLengthEpsilon);
  Doubles decay(dim);
  for (int i = 0; i < dim; ++i) decay[i] = Decay(args, row, head, i);
  Doubles read(shape.value_dim);
  for (int j = 0; j < shape.value_dim; ++j) {
    double* column = matrix + j * dim;
    for (int i = 0; i < dim; ++i) column[i] *= decay[i];
    const double recalled = std::inner_product(k, k + dim, column, 0.0) / k_length;
    const double change = Sigmoid(args.strength.row(row)[head]) * (v[j] - recalled);
    for (int i = 0; i < dim; ++i) column[i] += k[i] / k_length * change;
    read[j] = std::inner_product(q, q + dim, column, 0.0) / q_length;
  }
  return read;
}

void AttendRow(const DeltaArgs& args, int row, Doubles& state) {
  const DeltaShape& shape = args.shape;
  const Doubles mixed = Convolve(args, row, state.data());
  for (int head = 0; head < shape.value_heads; ++head) {
    const int first = head * shape.value_dim;
    const Doubles read =
        Step(args, row, head, mixed, &state[shape.taps * shape.channels() + first * shape.key_dim]);
    if (args.out.data == nullptr) continue;
    const double root = std::sqrt(SumOfSquares(read) / shape.value_dim + args.epsilon);
    for (int j = 0; j < shape.value_dim; ++j) {
      const double gate = args.gate.row(row)[first + j];
      args.out.row(row)[first + j] =
          read[j] / root * args.norm.data[j] * Sigmoid(gate) * (args.silu_gate ? gate : 1);
    }
  }
}

class PlainRecurrentOps : public RecurrentOps {
 public:
  explicit PlainRecurrentOps(Context& context) : context_(context) {}

  size_t DeltaStateBytes(const DeltaShape& shape) const override {
    return (StateValues(shape) * sizeof(double) + 63) / 64 * 64;
  }

  void DeltaAttend(const DeltaArgs& args) override {
    for (const RowRange& range : context_.ranges) {
      auto* slot = reinterpret_cast<double*>(args.state.data + range.slot * args.state.slot_stride);
      Doubles state(StateValues(args.shape));
      if (range.first_position > 0) std::copy_n(slot, state.size(), state.begin());
      for (int row = 0; row < range.rows; ++row) {
        AttendRow(args, range.first_row + row, state);
        if (row + 1 == range.rows - range.held_rows) std::ranges::copy(state, slot);
      }
    }
  }

  void MixDepths(Tensor stack, Tensor query, float epsilon, Tensor out) override {
    const int width = out.columns;
    for (int row = 0; row < out.rows; ++row) {
      Doubles sum(width);
      double total = 0;
      for (int at = row; at < stack.rows; at += out.rows) {
        const float* v = stack.row(at);
        const double weight =
            std::exp(Dot(query.data, v, width) / std::sqrt(Dot(v, v, width) / width + epsilon));
        for (int i = 0; i < width; ++i) sum[i] += weight * v[i];
        total += weight;
      }
      for (int i = 0; i < width; ++i) out.row(row)[i] = sum[i] / total;
    }
  }

  void Clear(Tensor out) override { std::fill_n(out.data, out.size(), 0.0F); }

 private:
  Context& context_;
};

}  // namespace

std::shared_ptr<RecurrentOps> NewRecurrentOps(Context& context) {
  return std::make_shared<PlainRecurrentOps>(context);
}

}  // namespace tandem::plain
