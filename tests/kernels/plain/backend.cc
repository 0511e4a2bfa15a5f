#include "tests/kernels/plain_backend.h"

#include <algorithm>
#include <cmath>

#include "kernels/formats/convert.h"
#include "kernels/ops/latent_attention.h"
#include "kernels/ops/rotation.h"
#include "proto/sampling/process_row.h"
#include "tests/kernels/plain/context.h"

namespace tandem {
namespace plain {
namespace {

class PlainBuffer : public Buffer {
 public:
  explicit PlainBuffer(size_t bytes) : bytes_(bytes) {}
  std::byte* data() const override { return bytes_.data(); }

 private:
  mutable std::vector<std::byte> bytes_;
};

void Normalize(const float* in, const float* weight, int count, float epsilon, float* out) {
  const double scale = 1 / std::sqrt(Dot(in, in, count) / count + epsilon);
  for (int i = 0; i < count; ++i) out[i] = in[i] * scale * weight[i];
}

double Bounded(double x, double bound) { return bound > 0 ? bound * std::tanh(x / bound) : x; }

double Activate(const Activation& activation, double gate, double value) {
  if (const double limit = activation.limit; limit > 0) {
    gate = std::min(gate, limit);
    value = std::clamp(value, -limit, limit);
  }
  const double opening = activation.slope * gate + activation.curve * std::pow(gate, 3);
  return Bounded(gate, activation.gate_bound) / (1 + std::exp(-opening)) *
         (Bounded(value, activation.value_bound) + activation.value_offset);
}

class PlainBackend : public Backend {
 public:
  std::string numeric_class() const override { return "plain"; }
  size_t FreeMemory() const override { return size_t{64} << 20; }

  absl::StatusOr<std::unique_ptr<Buffer>> Allocate(size_t bytes) override {
    return std::make_unique<PlainBuffer>(bytes);
  }

  absl::StatusOr<std::unique_ptr<Matrix>> NewMatrix(const MatrixShape& shape) override {
    return std::make_unique<PlainMatrix>(shape);
  }

  void WriteRows(Matrix& matrix, int first_row, std::span<const std::byte> values) override {
    const MatrixShape& shape = matrix.shape();
    float* to = static_cast<PlainMatrix&>(matrix).values.data() + first_row * shape.columns;
    for (size_t at = 0; at < values.size(); at += shape.row_bytes(), to += shape.columns) {
      WidenRow(shape, &values[at], to);
    }
  }

  void Upload(std::span<const float> values, Tensor out) override {
    std::ranges::copy(values, out.data);
  }

  absl::StatusOr<std::vector<float>> Download(Tensor in) override {
    return std::vector<float>(in.data, in.data + in.size());
  }

  void Embed(const Matrix& table, std::span<const TokenId> tokens, const TokenMap& map,
             Tensor out) override {
    for (int row = 0; row < out.rows; ++row) {
      const int found = map.Row(tokens[row], table.shape().rows);
      for (int i = 0; i < out.columns; ++i) {
        out.row(row)[i] = found < 0 ? 0 : static_cast<const PlainMatrix&>(table).row(found)[i];
      }
    }
  }

  void GatherRows(Tensor in, std::span<const int> rows, Tensor out) override {
    for (int row = 0; row < out.rows; ++row)
      std::copy_n(in.row(rows[row]), in.columns, out.row(row));
  }

  void CopyColumns(Tensor in, int in_first, Tensor out, int out_first, int count) override {
    for (int row = 0; row < out.rows; ++row) {
      std::copy_n(in.row(row) + in_first, count, out.row(row) + out_first);
    }
  }

  void JoinParts(Tensor parts, Tensor out) override {
    const int width = parts.columns / out.rows;
    for (int part = 0; part < parts.rows; ++part) {
      const int first = std::min(part * width, out.columns - width);
      CopyColumns({parts.row(part), out.rows, width}, 0, out, first, width);
    }
  }

  void MergeParts(Tensor parts, Tensor out) override {
    std::vector<uint32_t> bits(out.size());
    for (size_t i = 0; i < parts.size(); ++i) {
      bits[i % out.size()] |= std::bit_cast<uint32_t>(parts.data[i]);
    }
    for (size_t i = 0; i < out.size(); ++i) out.data[i] = std::bit_cast<float>(bits[i]);
  }

  void Add(Tensor addend, Tensor sum) override {
    for (size_t i = 0; i < sum.size(); ++i) sum.data[i] += addend.data[i];
  }

  void Rescale(Tensor values, float factor, float bound) override {
    for (float& value : std::span(values.data, values.size()))
      value = Bounded(value * factor, bound);
  }

  void GateValues(const Activation& activation, Tensor gates, Tensor values) override {
    for (size_t i = 0; i < values.size(); ++i) {
      values.data[i] = Activate(activation, gates.data[i], values.data[i]);
    }
  }

  void RmsNorm(Tensor in, Tensor weight, float epsilon, Tensor out) override {
    for (int row = 0; row < in.rows; ++row) {
      Normalize(in.row(row), weight.data, in.columns, epsilon, out.row(row));
    }
  }

  void MatMul(Tensor in, const Matrix& weights, Tensor bias, Tensor out) override {
    const MatrixShape& shape = weights.shape();
    for (int i = 0; i < in.rows * shape.count; ++i) {
      static_cast<const PlainMatrix&>(weights).Apply(i % shape.count, in.data + i * shape.columns,
                                                     bias.data, out.data + i * shape.outputs());
    }
  }

  // A page is [kPageTokens, keys and values, kv_heads, head_dim].
  size_t KvBytesPerPage(const AttentionShape& shape) const override {
    return sizeof(float) * kPageTokens * 2 * shape.kv_heads * shape.head_dim;
  }

  void BeginPass(std::span<const RowRange> ranges) override { UsePages(ranges); }

  void UsePages(std::span<const RowRange> ranges) override {
    context_.ranges = ranges;
    context_.places.clear();
    for (const RowRange& range : ranges) {
      for (int i = 0; i < range.rows; ++i)
        context_.places.push_back({range.pages, range.first_position + i});
    }
  }

  void Rotation(const RotationArgs& args, Tensor out) override {
    for (int row = 0; row < out.rows; ++row) {
      for (int pair = 0; pair < args.frequencies.columns; ++pair) {
        args.Write(context_.places[row].position, pair, out.row(row));
      }
    }
  }

  void RotateAndStore(const AttentionShape& shape, const HeadNorms& norms, Tensor rotation,
                      Tensor qkv, KvView cache) override {
    const int dim = shape.head_dim;
    for (int row = 0; row < qkv.rows; ++row) {
      for (int head = 0; head < shape.heads + shape.kv_heads; ++head) {
        float* x = qkv.row(row) + head * dim;
        const Tensor& norm = head < shape.heads ? norms.query : norms.key;
        if (norm.data != nullptr) Normalize(x, norm.data, dim, norms.epsilon, x);
        for (int i = 0, j = rotation.columns / 2; j < rotation.columns; ++i, ++j) {
          const double cosine = rotation.row(row)[i];
          const double sine = rotation.row(row)[j];
          const double first = x[i];
          x[i] = first * cosine - x[j] * sine;
          x[j] = x[j] * cosine + first * sine;
        }
      }
      const int position = context_.places[row].position;
      if (const auto [rate, period] = norms.query_growth; period > 0) {
        const double factor = 1 + rate * std::log1p(std::floor(1.0 * position / period));
        for (int i = 0; i < shape.heads * dim; ++i) qkv.row(row)[i] *= factor;
      }
      float* entry = Entry(shape, cache, row, position);
      std::copy_n(qkv.row(row) + shape.heads * dim, 2 * shape.kv_heads * dim, entry);
      for (int head = 0; norms.value.data != nullptr && head < shape.kv_heads; ++head) {
        float* value = entry + (shape.kv_heads + head) * dim;
        Normalize(value, norms.value.data, dim, norms.epsilon, value);
      }
      for (int head = 0; shape.fp8_cache && head < 2 * shape.kv_heads; ++head) {
        RoundAsCached(std::span(entry + head * dim, dim));
      }
    }
  }

  void Attend(const AttentionShape& shape, Tensor qkv, KvView cache, Tensor sinks,
              Tensor out) override {
    const int dim = shape.head_dim;
    for (int row = 0; row < qkv.rows; ++row) {
      const RowRange& range =
          *(std::ranges::upper_bound(context_.ranges, row, {}, &RowRange::first_row) - 1);
      const int end =
          shape.sees_ahead ? range.first_position + range.rows : context_.places[row].position + 1;
      const int window_end = shape.block_window ? range.first_position + 1 : end;
      const int begin = std::max(std::min(shape.skipped_keys, range.first_position),
                                 shape.window > 0 ? window_end - shape.window : 0);
      for (int head = 0; head < shape.heads; ++head) {
        std::vector<double> sums(dim);
        double total = sinks.data != nullptr ? std::exp(sinks.data[head]) : 0;
        for (int at = begin; at < end; ++at) {
          const float* key =
              Entry(shape, cache, row, at) + head * shape.kv_heads / shape.heads * dim;
          const double weight = std::exp(Dot(qkv.row(row) + head * dim, key, dim) / std::sqrt(dim));
          for (int i = 0; i < dim; ++i) sums[i] += weight * key[shape.kv_heads * dim + i];
          total += weight;
        }
        for (int i = 0; i < dim; ++i) out.row(row)[head * dim + i] = sums[i] / total;
      }
    }
  }

  absl::StatusOr<std::vector<ProcessedRow>> ProcessLogits(std::span<const Tensor> rows,
                                                          std::span<const RowJob> jobs) override {
    std::vector<ProcessedRow> results(rows.size());
    for (size_t i = 0; i < rows.size(); ++i) {
      results[i] = ProcessRow({rows[i].data, rows[i].size()}, jobs[i]);
    }
    return results;
  }

  ExpertOps& experts() override { return *experts_; }
  HeadOps& heads() override { return *latent_; }
  HyperOps& hyper() override { return *hyper_; }
  LatentOps& latent() override { return *latent_; }
  RecurrentOps& recurrent() override { return *recurrent_; }

  absl::StatusOr<std::shared_ptr<Transport>> Connect(const TransportSetup& /*setup*/) override {
    return absl::UnimplementedError("the plain backend has one rank");
  }

 private:
  float* Entry(const AttentionShape& shape, KvView cache, int row, int position) const {
    std::byte* page =
        cache.data + context_.places[row].pages[position / kPageTokens] * cache.page_stride;
    return reinterpret_cast<float*>(page) +
           position % kPageTokens * 2 * shape.kv_heads * shape.head_dim;
  }

  Context context_;
  std::shared_ptr<ExpertOps> experts_ = NewExpertOps(context_);
  std::shared_ptr<HyperOps> hyper_ = NewHyperOps(context_);
  std::shared_ptr<LatentOps> latent_ = NewLatentOps(context_);
  std::shared_ptr<RecurrentOps> recurrent_ = NewRecurrentOps(context_);
};

}  // namespace

void PlainMatrix::Apply(int matrix, const float* in, const float* bias, float* out) const {
  const auto feature = [&](int index) {
    return Dot(in, row(matrix * shape().rows + index), shape().columns) +
           (bias != nullptr ? bias[matrix * shape().rows + index] : 0);
  };
  const int outputs = shape().outputs();
  for (int i = 0; i < outputs; ++i) {
    out[i] =
        shape().gated ? Activate(shape().activation, feature(i), feature(outputs + i)) : feature(i);
  }
}

}  // namespace plain

std::unique_ptr<Backend> NewPlainBackend() { return std::make_unique<plain::PlainBackend>(); }

}  // namespace tandem
