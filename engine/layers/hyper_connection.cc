#include "engine/layers/hyper_connection.h"

#include <algorithm>
#include <vector>

#include "absl/status/status_macros.h"

namespace tandem {
namespace {

constexpr int kMaxParts = 32;
constexpr int kMinPartColumns = 32;

// The matrix has a few very long rows, which one thread or one block of a GPU would have to read
// alone. Cut by columns into the blocks of a block-diagonal matrix, it is work for many.
absl::StatusOr<std::unique_ptr<Matrix>> LoadInParts(WeightLoader& loader, const std::string& name,
                                                    int rows, int columns) {
  MatrixShape shape = {.rows = rows, .columns = columns};
  while (shape.count < kMaxParts && shape.columns % 2 == 0 &&
         shape.columns >= 2 * kMinPartColumns) {
    shape.count *= 2;
    shape.columns /= 2;
  }
  ASSIGN_OR_RETURN(const std::vector<float> stored, loader.ReadFloats(name, {rows, columns}));
  std::vector<float> parts(stored.size());
  for (size_t run = 0; run < stored.size() / shape.columns; ++run) {
    const size_t row = run / shape.count;
    const size_t part = run % shape.count;
    std::copy_n(&stored[run * shape.columns], shape.columns,
                &parts[(part * rows + row) * shape.columns]);
  }
  return loader.MakeMatrix(shape, parts);
}

}  // namespace

void FillStreams(Backend& backend, Tensor x, Tensor streams) {
  for (int first = 0; first < streams.columns; first += x.columns) {
    backend.CopyColumns(x, 0, streams, first, x.columns);
  }
}

absl::StatusOr<HyperConnection> HyperConnection::Load(WeightLoader& loader,
                                                      const std::string& prefix,
                                                      const StreamMixing& mixing, int hidden,
                                                      Role role) {
  const int n = mixing.streams;
  HyperConnection connection;
  connection.hidden_ = hidden;
  connection.route_columns_ = role == Role::kSite ? n + n * n : 0;
  const int logits = n + connection.route_columns_;
  const int scales = role == Role::kSite ? 3 : 1;
  ASSIGN_OR_RETURN(connection.projection_, LoadInParts(loader, prefix + "fn", logits, n * hidden));
  ASSIGN_OR_RETURN(connection.base_, loader.LoadVector({{prefix + "base", Slice::All(logits)}}));
  ASSIGN_OR_RETURN(connection.scale_, loader.LoadVector({{prefix + "scale", Slice::All(scales)}}));
  connection.mixing_ = mixing;
  connection.mixing_.base = connection.base_.values;
  connection.mixing_.scale = connection.scale_.values;
  return connection;
}

HyperConnection::Collapsed HyperConnection::Collapse(Pass& pass, Tensor streams) const {
  const Collapsed collapsed = {pass.Take(hidden_),
                               route_columns_ > 0 ? pass.Take(route_columns_) : Tensor()};
  const Tensor products = pass.Take(product_columns());
  pass.backend.MatMul(streams, *projection_, /*bias=*/{}, products);
  pass.backend.hyper().Collapse(mixing_, streams, products, collapsed.routes, collapsed.x);
  return collapsed;
}

}  // namespace tandem
