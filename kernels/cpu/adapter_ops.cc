// Adapters on the CPU. Their updates are computed first, and the product adds them as it stores.

#include <hwy/base.h>

#include <algorithm>
#include <array>

#include "absl/status/status_macros.h"
#include "kernels/cpu/arena.h"
#include "kernels/cpu/context.h"
#include "kernels/cpu/low_rank.h"
#include "kernels/cpu/matmul.h"
#include "kernels/formats/bfloat16.h"
#include "kernels/ops/adapters.h"

namespace tandem::cpu {
namespace {

struct PackedAdapter : AdapterWeights {
  std::unique_ptr<Buffer> buffer;
  std::vector<std::vector<PackedUpdate>> products;
};

// Lays factors out as PackedFactor says.
class FactorPacker {
 public:
  explicit FactorPacker(Precision precision) : rounds_(precision == Precision::kBFloat16) {}

  size_t Bytes(int rows, int columns) const {
    return hwy::RoundUpTo(rows, lanes_) * hwy::RoundUpTo(columns, kLowRankSums) * (rounds_ ? 2 : 4);
  }

  // `to` holds zeros so far.
  void WriteRow(const float* values, int row, int columns, std::byte* to) const {
    std::byte* panel = to + row / lanes_ * Bytes(lanes_, columns);
    const int lane = row % lanes_;
    if (!rounds_) {
      float* stored = reinterpret_cast<float*>(panel) + lane;
      for (int column = 0; column < columns; ++column) stored[column * lanes_] = values[column];
      return;
    }
    auto* stored = reinterpret_cast<uint16_t*>(panel) + 2 * lane;
    for (size_t column = 0; column < columns; ++column) {
      stored[column / 2 * 2 * lanes_ + column % 2] = FiniteToBFloat16(values[column]);
    }
  }

 private:
  const bool rounds_;
  const int lanes_ = VectorLanes();
};

class CpuAdapterOps : public AdapterOps {
 public:
  CpuAdapterOps(Context& context, MatMulScratch& scratch) : context_(context), scratch_(scratch) {}

  absl::StatusOr<std::unique_ptr<AdapterWeights>> NewAdapter(
      const AdapterUpdates& updates) override {
    const FactorPacker packer(context_.precision);
    const auto a_bytes = [&](const LowRankUpdate& update) {
      return packer.Bytes(update.rank, update.columns());
    };
    const auto b_bytes = [&](const LowRankUpdate& update) {
      return packer.Bytes(update.rows(), update.rank);
    };
    std::vector<size_t> starts = {0};  // Of each product's factors, and then the end.
    for (const std::vector<LowRankUpdate>& product : updates) {
      size_t& end = starts.emplace_back(size_t{starts.back()});
      for (const LowRankUpdate& update : product) end += a_bytes(update) + b_bytes(update);
    }
    auto adapter = std::make_unique<PackedAdapter>();
    ASSIGN_OR_RETURN(adapter->buffer, arena_.Allocate(starts.back()));
    adapter->products.resize(updates.size());
    context_.pool.Run(updates.size(), [&](int product) {
      std::byte* a = adapter->buffer->data() + starts[product];
      for (const LowRankUpdate& update : updates[product]) {
        const int columns = update.columns();
        std::byte* b = a + a_bytes(update);
        for (int row = 0; row < update.rank; ++row) {
          packer.WriteRow(&update.a[static_cast<size_t>(row) * columns], row, columns, a);
        }
        for (int row = 0; row < update.rows(); ++row) {
          packer.WriteRow(update.b_rows[row], row, update.rank, b);
        }
        adapter->products[product].push_back({.first_row = update.first_row,
                                              .scale = update.scale,
                                              .a = {a, update.rank, columns},
                                              .b = {b, update.rows(), update.rank}});
        a = b + b_bytes(update);
      }
    });
    return adapter;
  }

  void UseAdapters(std::span<const AdapterWeights* const> adapters) override {
    tiles_.clear();
    for (size_t i = 0; i < adapters.size(); ++i) {
      const auto* adapter = static_cast<const PackedAdapter*>(adapters[i]);
      if (adapter == nullptr) continue;
      const RowRange& range = context_.ranges[i];
      for (int row = range.first_row; row < range.first_row + range.rows; ++row) {
        Tile& tile = TileWithRoom(adapter);
        tile.rows[tile.count++] = row;
      }
    }
  }

  void MatMul(int product, Tensor in, const Matrix& weights, Tensor bias, Tensor out) override {
    const int width = weights.shape().rows;
    const size_t floats = static_cast<size_t>(in.rows) * width;
    if (sums_.size() < floats) sums_.resize(floats);
    const Tensor sums = {sums_.data(), in.rows, width};
    addends_.assign(in.rows, nullptr);
    tasks_.clear();
    for (const Tile& tile : tiles_) {
      const int updates = tile.adapter->products[product].size();
      for (int update = 0; update < updates; ++update) tasks_.push_back({&tile, update});
      for (int i = 0; i < tile.count && updates > 0; ++i) {
        addends_[tile.rows[i]] = sums.row(tile.rows[i]);
      }
    }
    context_.pool.Run(tasks_.size(), [&](int task) { RunTask(tasks_[task], product, in, sums); });
    cpu::MatMul({.in = in,
                 .weights = static_cast<const PackedMatrix&>(weights),
                 .bias = bias,
                 .out = out,
                 .precision = context_.precision,
                 .addends = addends_.data()},
                scratch_, context_.pool);
  }

 private:
  // Rows of one adapter, from any of the pass's ranges.
  struct Tile {
    const PackedAdapter* adapter;
    int count = 0;
    std::array<int, kLowRankTileRows> rows = {};
  };

  struct Task {
    const Tile* tile;
    int update;
  };

  Tile& TileWithRoom(const PackedAdapter* adapter) {
    const auto last = std::ranges::find(tiles_.rbegin(), tiles_.rend(), adapter, &Tile::adapter);
    if (last != tiles_.rend() && last->count < kLowRankTileRows) return *last;
    return tiles_.emplace_back(Tile{adapter});
  }

  // Writes the update's columns of `sums`, and zeros in those beside them that no update has.
  void RunTask(const Task& task, int product, Tensor in, Tensor sums) const {
    const Tile& tile = *task.tile;
    const std::vector<PackedUpdate>& updates = tile.adapter->products[product];
    const PackedUpdate& update = updates[task.update];
    const bool is_last = task.update + 1 == updates.size();
    const int end = is_last ? sums.columns : updates[task.update + 1].first_row;
    std::array<const float*, kLowRankTileRows> inputs = {};
    std::array<float*, kLowRankTileRows> outputs = {};
    for (int i = 0; i < tile.count; ++i) {
      float* row = sums.row(tile.rows[i]);
      if (task.update == 0) std::fill_n(row, update.first_row, 0.0F);
      std::fill(row + update.first_row + update.b.rows, row + end, 0.0F);
      inputs[i] = in.row(tile.rows[i]);
      outputs[i] = row + update.first_row;
    }
    MultiplyLowRank(update, context_.precision, std::span(inputs).first(tile.count),
                    std::span(outputs).first(tile.count));
  }

  Context& context_;
  MatMulScratch& scratch_;
  Arena arena_;
  std::vector<Tile> tiles_;  // Of the current pass.
  // Of the current product.
  std::vector<Task> tasks_;
  std::vector<float> sums_;            // [rows, the matrix's rows], grown as needed
  std::vector<const float*> addends_;  // For each row, its row of sums_, or null.
};

}  // namespace

std::shared_ptr<AdapterOps> NewAdapterOps(Context& context, MatMulScratch& scratch) {
  return std::make_shared<CpuAdapterOps>(context, scratch);
}

}  // namespace tandem::cpu
