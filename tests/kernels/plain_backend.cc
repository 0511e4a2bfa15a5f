#include "tests/kernels/plain_backend.h"

#include <algorithm>
#include <cmath>

#include "kernels/convert.h"
#include "proto/contract/process_row.h"

namespace tandem {
namespace {

class PlainBuffer : public Buffer {
 public:
  explicit PlainBuffer(size_t bytes) : bytes_(bytes) {}
  std::byte* data() const override { return bytes_.data(); }

 private:
  mutable std::vector<std::byte> bytes_;
};

struct PlainMatrix : Matrix {
  explicit PlainMatrix(const MatrixShape& shape)
      : Matrix(shape), values(static_cast<size_t>(shape.rows) * shape.columns) {}
  const float* row(int index) const { return &values[index * shape().columns]; }

  std::vector<float> values;
};

double Dot(const float* a, const float* b, int count) {
  double sum = 0;
  for (int i = 0; i < count; ++i) sum += double{a[i]} * b[i];
  return sum;
}

void Normalize(const float* in, const float* weight, int count, float epsilon, float* out) {
  const double scale = 1 / std::sqrt(Dot(in, in, count) / count + epsilon);
  for (int i = 0; i < count; ++i) out[i] = in[i] * scale * weight[i];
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
    const DType type = matrix.shape().type;
    float* to = &static_cast<PlainMatrix&>(matrix).values[first_row * matrix.shape().columns];
    for (size_t at = 0; at < values.size(); at += SizeOf(type))
      *to++ = LoadValue(type, &values[at]);
  }

  void Upload(std::span<const float> values, Tensor out) override {
    std::ranges::copy(values, out.data);
  }

  absl::StatusOr<std::vector<float>> Download(Tensor in) override {
    return std::vector<float>(in.data, in.data + in.size());
  }

  void Embed(const Matrix& table, std::span<const TokenId> tokens, Tensor out) override {
    for (int row = 0; row < out.rows; ++row) {
      std::copy_n(static_cast<const PlainMatrix&>(table).row(tokens[row]), out.columns,
                  out.row(row));
    }
  }

  void GatherRows(Tensor in, std::span<const int> rows, Tensor out) override {
    for (int row = 0; row < out.rows; ++row)
      std::copy_n(in.row(rows[row]), in.columns, out.row(row));
  }

  void Add(Tensor addend, Tensor sum) override {
    for (size_t i = 0; i < sum.size(); ++i) sum.data[i] += addend.data[i];
  }

  void RmsNorm(Tensor in, Tensor weight, float epsilon, Tensor out) override {
    for (int row = 0; row < in.rows; ++row) {
      Normalize(in.row(row), weight.data, in.columns, epsilon, out.row(row));
    }
  }

  void MatMul(Tensor in, const Matrix& weights, Tensor bias, Tensor out) override {
    for (int row = 0; row < in.rows; ++row) {
      const auto feature = [&](int index) {
        return Dot(in.row(row), static_cast<const PlainMatrix&>(weights).row(index), in.columns) +
               (bias.data != nullptr ? bias.data[index] : 0);
      };
      for (int i = 0; i < out.columns; ++i) {
        const double y = feature(i);
        out.row(row)[i] =
            weights.shape().gated ? y / (1 + std::exp(-y)) * feature(out.columns + i) : y;
      }
    }
  }

  // A page is [kPageTokens, keys and values, kv_heads, head_dim].
  size_t KvBytesPerPage(const AttentionShape& shape) const override {
    return sizeof(float) * kPageTokens * 2 * shape.kv_heads * shape.head_dim;
  }

  void BeginPass(std::span<const RowRange> ranges) override {
    places_.clear();
    for (const RowRange& range : ranges) {
      for (int i = 0; i < range.rows; ++i)
        places_.push_back({range.pages, range.first_position + i});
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
        for (int i = 0, j = dim / 2; j < dim; ++i, ++j) {
          const double cosine = rotation.row(row)[i];
          const double sine = rotation.row(row)[j];
          const double first = x[i];
          x[i] = first * cosine - x[j] * sine;
          x[j] = x[j] * cosine + first * sine;
        }
      }
      std::copy_n(qkv.row(row) + shape.heads * dim, 2 * shape.kv_heads * dim,
                  Entry(shape, cache, row, places_[row].position));
    }
  }

  void Attend(const AttentionShape& shape, Tensor qkv, KvView cache, Tensor out) override {
    const int dim = shape.head_dim;
    for (int row = 0; row < qkv.rows; ++row) {
      const int end = places_[row].position + 1;
      for (int head = 0; head < shape.heads; ++head) {
        std::vector<double> sums(dim);
        double total = 0;
        for (int at = shape.window > 0 ? std::max(0, end - shape.window) : 0; at < end; ++at) {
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

 private:
  struct Place {
    std::span<const int32_t> pages;
    int position;
  };

  float* Entry(const AttentionShape& shape, KvView cache, int row, int position) const {
    std::byte* page = cache.data + places_[row].pages[position / kPageTokens] * cache.page_stride;
    return reinterpret_cast<float*>(page) +
           position % kPageTokens * 2 * shape.kv_heads * shape.head_dim;
  }

  std::vector<Place> places_;
};

}  // namespace

std::unique_ptr<Backend> NewPlainBackend() { return std::make_unique<PlainBackend>(); }

}  // namespace tandem
