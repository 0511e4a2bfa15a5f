#include "kernels/cuda/row_ops.h"

#include <algorithm>

#include "kernels/cuda/device.h"

namespace tandem::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxNormThreads = 1024;

LaunchShape ThreadForEach(size_t values) {
  return {.x = DivideUp(values, kThreads), .threads = kThreads};
}

struct CopyParams {
  Tensor in;
  Tensor out;
  const int* rows;  // Null copies each row to the same row.
  int count;        // Columns.
};

TANDEM_KERNEL(kThreads) CopyKernel(CopyParams p) {
  const size_t at = GlobalThread();
  const int row = at / p.count;
  const int column = at % p.count;
  if (row >= p.out.rows) return;
  RowOf(p.out, row)[column] = RowOf(p.in, p.rows != nullptr ? p.rows[row] : row)[column];
}

struct PartsParams {
  Tensor parts;
  Tensor out;
};

TANDEM_KERNEL(kThreads) JoinKernel(PartsParams p) {
  const size_t row = GlobalThread() / p.out.columns;
  const int column = GlobalThread() % p.out.columns;
  if (row >= p.out.rows) return;
  const int width = p.parts.columns / p.out.rows;
  const int part = column / width;
  const int first = Min(part * width, p.out.columns - width);  // As CoverStart gives it.
  RowOf(p.out, row)[column] = RowOf(p.parts, part)[row * width + column - first];
}

TANDEM_KERNEL(kThreads) MergeKernel(PartsParams p) {
  const size_t at = GlobalThread();
  if (at >= p.parts.columns) return;
  uint32_t bits = 0;
  for (int part = 0; part < p.parts.rows; ++part) bits |= BitsOf(RowOf(p.parts, part)[at]);
  p.out.data[at] = FloatOf(bits);
}

struct AddParams {
  const float* addend;
  float* sum;
  size_t size;
};

TANDEM_KERNEL(kThreads) AddKernel(AddParams p) {
  const size_t at = GlobalThread();
  if (at < p.size) p.sum[at] += p.addend[at];
}

struct NormParams {
  Tensor in;
  const float* addend;  // Null, or added to `in` first.
  const float* weight;
  float* out;
  float epsilon;
};

// A block for each row. A thread loads a batch before it stores any of it, to wait only once.
TANDEM_KERNEL(kMaxNormThreads) NormKernel(NormParams p) {
  constexpr int kBatch = 8;
  const int columns = p.in.columns;
  const size_t start = static_cast<size_t>(BlockX()) * columns;
  float* row = p.in.data + start;
  const auto for_each_batch = [&](auto load, auto use) {
    for (int first = ThreadIndex(); first < columns; first += kBatch * BlockThreads()) {
      float values[kBatch];
      TANDEM_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int column = first + i * BlockThreads();
        values[i] = column < columns ? load(column) : 0;
      }
      TANDEM_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int column = first + i * BlockThreads();
        if (column < columns) use(column, values[i]);
      }
    }
  };

  float squares = 0;
  for_each_batch(
      [&](int at) { return p.addend != nullptr ? row[at] + p.addend[start + at] : row[at]; },
      [&](int at, float value) {
        if (p.addend != nullptr) row[at] = value;
        squares += value * value;
      });
  squares = BlockReduce(squares, Plus(), Shared<float>());
  const float scale = 1 / sqrtf(squares / static_cast<float>(columns) + p.epsilon);
  for_each_batch([&](int at) { return row[at] * scale * p.weight[at]; },
                 [&](int at, float value) { p.out[start + at] = value; });
}

struct RotationParams {
  RotationArgs args;
  PassView pass;
  Tensor out;
};

// A thread for each pair of each row.
TANDEM_KERNEL(kThreads) RotationKernel(RotationParams p) {
  const int pairs = p.args.frequencies.columns;
  const int row = GlobalThread() / pairs;
  if (row >= p.out.rows) return;
  p.args.Write(p.pass.PositionOf(row), GlobalThread() % pairs, RowOf(p.out, row));
}

}  // namespace

void GatherRows(Context& context, Tensor in, const int* rows, Tensor out) {
  Launch(context, CopyKernel, ThreadForEach(out.size()), {in, out, rows, out.columns});
}

void CopyColumns(Context& context, Tensor in, int in_first, Tensor out, int out_first, int count) {
  in.data += in_first;
  out.data += out_first;
  Launch(context, CopyKernel, ThreadForEach(static_cast<size_t>(out.rows) * count),
         {in, out, nullptr, count});
}

void JoinParts(Context& context, Tensor parts, Tensor out) {
  Launch(context, JoinKernel, ThreadForEach(out.size()), {parts, out});
}

void MergeParts(Context& context, Tensor parts, Tensor out) {
  Launch(context, MergeKernel, ThreadForEach(out.size()), {parts, out});
}

void Add(Context& context, Tensor addend, Tensor sum) {
  Launch(context, AddKernel, ThreadForEach(sum.size()), {addend.data, sum.data, sum.size()});
}

void AddAndNorm(Context& context, Tensor addend, Tensor sum, Tensor weight, float epsilon,
                Tensor out) {
  const int warps = std::min(DivideUp(sum.columns, 4 * kWarpLanes), kMaxNormThreads / kWarpLanes);
  Launch(context, NormKernel,
         {.x = sum.rows, .threads = warps * kWarpLanes, .shared_bytes = warps * 4},
         {sum, addend.data, weight.data, out.data, epsilon});
}

void Rotation(Context& context, const RotationArgs& args, Tensor out) {
  Launch(context, RotationKernel, ThreadForEach(out.size() / 2), {args, context.pass, out});
}

}  // namespace tandem::cuda
