#include "kernels/cuda/adapters/adapter_ops.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "absl/status/status_macros.h"
#include "kernels/cuda/adapters/adapter_kernels.h"
#include "kernels/cuda/products/matmul.h"
#include "kernels/formats/bfloat16.h"
#include "kernels/ops/adapters.h"

namespace tandem::cuda {
namespace {

struct DeviceAdapter : AdapterWeights {
  std::unique_ptr<Buffer> buffer;  // The table of AdapterTile::updates, and then the weights.
  std::vector<int> update_counts;  // For each product.
  int max_rank = 0;
};

// Lays out on the host what a DeviceAdapter's buffer holds.
class AdapterImage {
 public:
  static size_t Bytes(const AdapterUpdates& updates, Precision precision) {
    size_t weights = 0;
    for (const std::vector<LowRankUpdate>& product : updates) {
      for (const LowRankUpdate& update : product) {
        weights += update.a.size() + update.b_rows.size() * update.rank;
      }
    }
    return TableBytes(updates) + weights * (precision == Precision::kFloat32 ? 4 : 2);
  }

  AdapterImage(const AdapterUpdates& updates, Precision precision, const std::byte* on_device)
      : rounds_(precision == Precision::kBFloat16),
        words_(DivideUp(Bytes(updates, precision), sizeof(float))),
        end_(TableBytes(updates)) {
    std::vector<DeviceUpdate> table(updates.size() * kMaxUpdates);
    for (size_t product = 0; product < updates.size(); ++product) {
      DeviceUpdate* entry = &table[product * kMaxUpdates];
      for (const LowRankUpdate& update : updates[product]) {
        const std::byte* a = on_device + end_;
        for (const float value : update.a) Append(value);
        const std::byte* b = on_device + end_;
        for (int k = 0; k < update.rank; ++k) {
          for (const float* row : update.b_rows) Append(row[k]);
        }
        *entry++ = {a, b, update.first_row, update.rows(), update.rank, update.scale};
      }
    }
    std::memcpy(words_.data(), table.data(), TableBytes(updates));
  }

  std::span<const float> words() const { return words_; }

 private:
  static size_t TableBytes(const AdapterUpdates& updates) {
    return sizeof(DeviceUpdate) * kMaxUpdates * updates.size();
  }

  void Append(float value) {
    const auto put = [this](auto stored) {
      std::memcpy(reinterpret_cast<std::byte*>(words_.data()) + end_, &stored, sizeof(stored));
      end_ += sizeof(stored);
    };
    rounds_ ? put(FiniteToBFloat16(value)) : put(value);
  }

  const bool rounds_;
  std::vector<float> words_;
  size_t end_;  // In bytes.
};

// Memory that another Buffer owns.
class BorrowedBuffer : public Buffer {
 public:
  explicit BorrowedBuffer(std::byte* data) : data_(data) {}
  std::byte* data() const override { return data_; }

 private:
  std::byte* data_;
};

// The same weights without their activation: a product with them gives every stored row's sum. The
// shape stays, so that the product takes the same fast kernels.
DeviceMatrix WithoutActivation(const DeviceMatrix& gated) {
  MatrixView view = gated.view();
  view.outputs = view.stored_rows();
  view.gated = false;
  return {gated.shape(), view, std::make_unique<BorrowedBuffer>(view.data)};
}

class CudaAdapterOps : public AdapterOps {
 public:
  CudaAdapterOps(Backend& backend, Context& context) : backend_(backend), context_(context) {}

  absl::StatusOr<std::unique_ptr<AdapterWeights>> NewAdapter(
      const AdapterUpdates& updates) override {
    auto adapter = std::make_unique<DeviceAdapter>();
    const int words = DivideUp(AdapterImage::Bytes(updates, context_.precision), sizeof(float));
    ASSIGN_OR_RETURN(adapter->buffer, backend_.Allocate(sizeof(float) * words));
    const AdapterImage image(updates, context_.precision, adapter->buffer->data());
    backend_.Upload(image.words(), adapter->buffer->View(1, words));
    for (const std::vector<LowRankUpdate>& product : updates) {
      adapter->update_counts.push_back(product.size());
      for (const LowRankUpdate& update : product) {
        adapter->max_rank = std::max(adapter->max_rank, update.rank);
      }
    }
    return adapter;
  }

  void UseAdapters(std::span<const AdapterWeights* const> adapters) override {
    tiles_.clear();
    used_.clear();
    rank_room_ = kShrinkRanks;
    for (size_t i = 0; i < adapters.size(); ++i) {
      const DeviceUpdate* updates = nullptr;
      if (const auto* adapter = static_cast<const DeviceAdapter*>(adapters[i])) {
        updates = reinterpret_cast<const DeviceUpdate*>(adapter->buffer->data());
        if (std::ranges::count(used_, adapter) == 0) used_.push_back(adapter);
        rank_room_ = std::max(rank_room_, Bucket(adapter->max_rank));
      }
      const RowRange& range = context_.ranges[i];
      for (int row = 0; row < range.rows; row += kAdapterTileRows) {
        tiles_.push_back(
            {updates, range.first_row + row, std::min(kAdapterTileRows, range.rows - row)});
      }
    }
    staged_tiles_ = context_.stream.Stage<AdapterTile>(tiles_);
  }

  void MatMul(int product, Tensor in, const Matrix& weights, Tensor bias, Tensor out) override {
    AdaptedTiles work = {.product = product, .in = in, .rank_room = rank_room_, .out = out};
    for (const DeviceAdapter* adapter : used_) {
      work.updates = std::max(work.updates, adapter->update_counts[product]);
    }
    const auto& matrix = static_cast<const DeviceMatrix&>(weights);
    if (work.updates > 0 && weights.shape().gated) {
      work.bias = bias.data;
      work.activation = weights.shape().activation;
      const DeviceMatrix plain = WithoutActivation(matrix);
      return RunInPieces(work, &plain);
    }
    cuda::MatMul(context_, in, matrix, bias, out);
    if (work.updates > 0) RunInPieces(work, /*plain=*/nullptr);
  }

 private:
  // Takes as many tiles at a time as the second half of the workspace holds. For a gated product it
  // first multiplies them by `plain`, which has the first half.
  void RunInPieces(AdaptedTiles work, const DeviceMatrix* plain) {
    constexpr size_t kAlignment = 256;
    const size_t half = context_.workspace.size() / 2 / kAlignment * kAlignment;
    Context for_products = context_;
    for_products.workspace = context_.workspace.first(half);
    auto* memory = reinterpret_cast<float*>(context_.workspace.data() + half);
    const int sum_columns = plain == nullptr ? 0 : plain->view().outputs;
    const int most_rows = half / sizeof(float) / (sum_columns + work.updates * work.rank_room);
    if (most_rows < kAdapterTileRows) {
      return context_.stream.Fail("a row of an adapted product is too long for this GPU");
    }

    for (size_t first = 0; first < tiles_.size(); first += work.tile_count) {
      size_t end = first;
      int rows = 0;
      while (end < tiles_.size() && rows + tiles_[end].rows <= most_rows) {
        rows += tiles_[end++].rows;
      }
      work.tiles = staged_tiles_ + first;
      work.tile_count = end - first;
      work.first_row = tiles_[first].first_row;
      work.shrunk = memory + static_cast<size_t>(rows) * sum_columns;
      if (plain != nullptr) {
        work.sums = {memory, rows, sum_columns};
        cuda::MatMul(for_products, work.in.Rows(work.first_row, rows), *plain, /*bias=*/{},
                     work.sums);
      }
      ShrinkAndExpand(context_, work);
    }
  }

  Backend& backend_;
  Context& context_;
  // Of the current pass.
  std::vector<AdapterTile> tiles_;
  const AdapterTile* staged_tiles_ = nullptr;
  std::vector<const DeviceAdapter*> used_;
  int rank_room_ = 0;
};

}  // namespace

std::shared_ptr<AdapterOps> NewAdapterOps(Backend& backend, Context& context) {
  return std::make_shared<CudaAdapterOps>(backend, context);
}

}  // namespace tandem::cuda
