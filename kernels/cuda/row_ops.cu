#include "kernels/cuda/row_ops.h"

#include "kernels/cuda/activation.h"

namespace tandem::cuda {
namespace {

constexpr int kThreads = 256;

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
  FollowEarlierKernels();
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
  FollowEarlierKernels();
  const size_t row = GlobalThread() / p.out.columns;
  const int column = GlobalThread() % p.out.columns;
  if (row >= p.out.rows) return;
  const int width = p.parts.columns / p.out.rows;
  const int part = column / width;
  const int first = Min(part * width, p.out.columns - width);  // As CoverStart gives it.
  Put(RowOf(p.parts, part)[row * width + column - first], p.out, row, column);
}

TANDEM_KERNEL(kThreads) MergeKernel(PartsParams p) {
  FollowEarlierKernels();
  const size_t at = GlobalThread();
  if (at >= p.parts.columns) return;
  uint32_t bits = 0;
  for (int part = 0; part < p.parts.rows; ++part) bits |= BitsOf(RowOf(p.parts, part)[at]);
  p.out.data[at] = FloatOf(bits);
}

struct RescaleParams {
  Tensor values;
  float factor;
  float bound;
};

TANDEM_KERNEL(kThreads) RescaleKernel(RescaleParams p) {
  FollowEarlierKernels();
  const size_t at = GlobalThread();
  if (at / p.values.columns >= p.values.rows) return;
  p.values.data[at] = Bounded(p.values.data[at] * p.factor, p.bound);
}

struct ActivateParams {
  Activation activation;
  const float* gates;
  Tensor values;
};

TANDEM_KERNEL(kThreads) ActivateKernel(ActivateParams p) {
  FollowEarlierKernels();
  const size_t at = GlobalThread();
  if (at / p.values.columns >= p.values.rows) return;
  p.values.data[at] = Activate(p.activation, p.gates[at], p.values.data[at]);
}

struct RotationParams {
  RotationArgs args;
  PassView pass;
  Tensor out;
};

// A thread for each pair of each row.
TANDEM_KERNEL(kThreads) RotationKernel(RotationParams p) {
  FollowEarlierKernels();
  const int pairs = p.args.frequencies.columns;
  const int row = GlobalThread() / pairs;
  if (row >= p.out.rows) return;
  p.args.Write(p.pass.PositionOf(row), GlobalThread() % pairs, RowOf(p.out, row));
}

}  // namespace

void GatherRows(Context& context, Tensor in, const int* rows, Tensor out) {
  LaunchDependent(context, CopyKernel, ThreadForEach(out.size()), {in, out, rows, out.columns});
}

void CopyColumns(Context& context, Tensor in, int in_first, Tensor out, int out_first, int count) {
  in.data += in_first;
  out.data += out_first;
  LaunchDependent(context, CopyKernel, ThreadForEach(static_cast<size_t>(out.rows) * count),
                  {in, out, nullptr, count});
}

void JoinParts(Context& context, Tensor parts, Tensor out) {
  LaunchDependent(context, JoinKernel, ThreadForEach(out.size()), {parts, out});
}

void MergeParts(Context& context, Tensor parts, Tensor out) {
  LaunchDependent(context, MergeKernel, ThreadForEach(out.size()), {parts, out});
}

void Rescale(Context& context, Tensor values, float factor, float bound) {
  LaunchDependent(context, RescaleKernel, ThreadForEach(values.size()), {values, factor, bound});
}

void GateValues(Context& context, const Activation& activation, Tensor gates, Tensor values) {
  LaunchDependent(context, ActivateKernel, ThreadForEach(values.size()),
                  {activation, gates.data, values});
}

void Rotation(Context& context, const RotationArgs& args, Tensor out) {
  LaunchDependent(context, RotationKernel, ThreadForEach(out.size() / 2),
                  {args, context.pass, out});
}

}  // namespace tandem::cuda
