#include "kernels/cpu/cpu_backend.h"

#include <algorithm>
#include <bit>

#include "absl/strings/str_cat.h"
#include "kernels/cpu/arena.h"
#include "kernels/cpu/attention.h"
#include "kernels/cpu/context.h"
#include "kernels/cpu/host.h"
#include "kernels/cpu/kv_layout.h"
#include "kernels/cpu/matmul.h"
#include "kernels/cpu/row_ops.h"
#include "kernels/cpu/row_scanner.h"
#include "kernels/cpu/split_scanner.h"
#include "kernels/cpu/target_choice.h"
#include "kernels/ops/latent_attention.h"
#include "kernels/ops/rotation.h"
#include "kernels/transport.h"

namespace tandem {
namespace cpu {
namespace {

class CpuBackend : public Backend {
 public:
  CpuBackend(Precision precision, int threads) : precision_(precision), pool_(threads) {}

  std::string numeric_class() const override {
    return absl::StrCat(FusesMultiplyAdd() ? "cpu" : "cpu_without_fma",
                        precision_ == Precision::kFloat32 ? "-f32" : "-bf16");
  }

  size_t FreeMemory() const override { return AvailableMemory(); }
  uint64_t progress() const override { return pool_.progress(); }

  absl::StatusOr<std::unique_ptr<Buffer>> Allocate(size_t bytes) override {
    return buffers_.Allocate(bytes);
  }

  absl::StatusOr<std::unique_ptr<Matrix>> NewMatrix(const MatrixShape& shape) override {
    return PackedMatrix::Create(shape, VectorLanes(), matrices_);
  }

  void WriteRows(Matrix& matrix, int first_row, std::span<const std::byte> values) override {
    const size_t row_bytes = matrix.shape().row_bytes();
    pool_.RunGrouped(values.size() / row_bytes, kMatrixBlock, [&](int row) {
      static_cast<PackedMatrix&>(matrix).WriteRow(first_row + row, &values[row * row_bytes]);
    });
  }

  void Upload(std::span<const float> values, Tensor out) override {
    std::ranges::copy(values, out.data);
  }

  absl::StatusOr<std::vector<float>> Download(Tensor in) override {
    return std::vector<float>(in.data, in.data + in.size());
  }

  void Embed(const Matrix& table, std::span<const TokenId> tokens, const TokenMap& map,
             Tensor out) override {
    pool_.Run(out.rows, [&](int row) {
      const int found = map.Row(tokens[row], table.shape().rows);
      if (found < 0) {
        std::fill_n(out.row(row), out.columns, 0.0F);
      } else {
        static_cast<const PackedMatrix&>(table).ReadRow(found, out.row(row));
      }
    });
  }

  void GatherRows(Tensor in, std::span<const int> rows, Tensor out) override {
    pool_.RunGrouped(out.rows, kRowGrain,
                     [&](int row) { std::copy_n(in.row(rows[row]), in.columns, out.row(row)); });
  }

  void CopyColumns(Tensor in, int in_first, Tensor out, int out_first, int count) override {
    pool_.RunGrouped(out.rows, kRowGrain, [&](int row) {
      std::copy_n(in.row(row) + in_first, count, out.row(row) + out_first);
    });
  }

  void JoinParts(Tensor parts, Tensor out) override {
    const int width = parts.columns / out.rows;
    pool_.RunGrouped(out.rows, kRowGrain, [&](int row) {
      for (int part = 0; part < parts.rows; ++part) {
        const float* from = parts.row(part) + static_cast<size_t>(row) * width;
        std::copy_n(from, width, out.row(row) + CoverStart(part, width, out.columns));
      }
    });
  }

  void MergeParts(Tensor parts, Tensor out) override {
    for (int at = 0; at < parts.columns; ++at) {
      uint32_t bits = 0;
      for (int part = 0; part < parts.rows; ++part) {
        bits |= std::bit_cast<uint32_t>(parts.row(part)[at]);
      }
      out.data[at] = std::bit_cast<float>(bits);
    }
  }

  void Add(Tensor addend, Tensor sum) override { AddRows(addend, sum, pool_); }

  void Rescale(Tensor values, float factor, float bound) override {
    RescaleRows(values, factor, bound, pool_);
  }

  void GateValues(const Activation& activation, Tensor gates, Tensor values) override {
    ActivateRows(activation, gates, values, pool_);
  }

  void RmsNorm(Tensor in, Tensor weight, float epsilon, Tensor out) override {
    NormalizeRows(in, weight, epsilon, out, pool_);
  }

  void AddAndNorm(Tensor addend, Tensor sum, Tensor weight, float epsilon, Tensor out) override {
    AddAndNormalizeRows(addend, sum, weight, epsilon, out, pool_);
  }

  void MatMul(Tensor in, const Matrix& weights, Tensor bias, Tensor out) override {
    cpu::MatMul({in, static_cast<const PackedMatrix&>(weights), bias, out, precision_}, products_,
                pool_);
  }

  size_t KvBytesPerPage(const AttentionShape& shape) const override {
    const DType type = precision_ == Precision::kFloat32 ? DType::kFloat32 : DType::kBFloat16;
    return (shape.fp8_cache ? 1 : SizeOf(type)) * shape.kv_heads * KvLayout(shape).head_elements;
  }

  void BeginPass(std::span<const RowRange> ranges) override { UsePages(ranges); }

  void UsePages(std::span<const RowRange> ranges) override {
    context_.ranges = ranges;
    places_.clear();
    for (const RowRange& range : ranges) {
      for (int at = range.first_position; at < range.first_position + range.rows; ++at) {
        places_.push_back({range.pages[at / kPageTokens], at});
      }
    }
  }

  void Rotation(const RotationArgs& args, Tensor out) override {
    pool_.RunGrouped(out.rows, kRowGrain, [&](int row) {
      for (int pair = 0; pair < args.frequencies.columns; ++pair) {
        args.Write(places_[row].position, pair, out.row(row));
      }
    });
  }

  void RotateAndStore(const AttentionShape& shape, const HeadNorms& norms, Tensor rotation,
                      Tensor qkv, KvView cache) override {
    RotateAndStoreRows({shape, norms, rotation, qkv, cache, places_, precision_}, pool_);
  }

  void Attend(const AttentionShape& shape, Tensor qkv, KvView cache, Tensor sinks,
              Tensor out) override {
    cpu::Attend({shape, qkv, cache, sinks, context_.ranges, out, precision_, partials_}, pool_);
  }

  absl::StatusOr<std::vector<ProcessedRow>> ProcessLogits(std::span<const Tensor> rows,
                                                          std::span<const RowJob> jobs) override {
    std::vector<ProcessedRow> results(jobs.size());
    const SplitScanner split(VectorRowScanner(), pool_);
    const RowScanner& scanner = jobs.size() == 1 ? split : VectorRowScanner();
    pool_.Run(jobs.size(), [&](int i) {
      results[i] = ProcessRow({rows[i].data, rows[i].size()}, jobs[i], scanner);
    });
    return results;
  }

  ExpertOps& experts() override { return *experts_; }
  HeadOps& heads() override { return *latent_; }
  HyperOps& hyper() override { return *hyper_; }
  LatentOps& latent() override { return *latent_; }
  RecurrentOps& recurrent() override { return *recurrent_; }
  AdapterOps* adapters() override { return adapters_.get(); }

  absl::StatusOr<std::shared_ptr<Transport>> Connect(const TransportSetup& setup) override {
    return setup.connect_host_transport();
  }

 private:
  const Precision precision_;
  ThreadPool pool_;
  Arena matrices_;  // Apart from the buffers, so that a pass streams through contiguous memory.
  Arena buffers_;
  MatMulScratch products_;
  std::vector<float> partials_;
  std::vector<StorePlace> places_;  // Of the current pass.
  Context context_ = {precision_, pool_};
  std::shared_ptr<AdapterOps> adapters_ = NewAdapterOps(context_, products_);
  std::shared_ptr<ExpertOps> experts_ = NewExpertOps(context_);
  std::shared_ptr<HyperOps> hyper_ = NewHyperOps(context_);
  std::shared_ptr<LatentOps> latent_ = NewLatentOps(context_);
  std::shared_ptr<RecurrentOps> recurrent_ = NewRecurrentOps(context_);
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Backend> NewCpuBackend(Precision precision, int threads) {
  return std::make_unique<cpu::CpuBackend>(precision,
                                           threads > 0 ? threads : cpu::AvailableCores());
}

}  // namespace tandem
