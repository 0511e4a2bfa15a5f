// Routing and the products of a mixture of experts. The host never learns what was chosen: grids
// are sized for the worst case, and the blocks that are not needed leave at once.

#include "kernels/ops/experts.h"

#include <algorithm>

#include "kernels/cuda/device.h"
#include "kernels/cuda/products/matmul.h"
#include "kernels/cuda/steps/steps.h"

namespace tandem::cuda {
namespace {

constexpr int kThreads = 256;

struct CombineParams {
  Tensor results;  // [rows * chosen, columns]
  Tensor weights;
  Tensor out;
};

TANDEM_KERNEL(kThreads) CombineKernel(CombineParams p) {
  FollowEarlierKernels();
  const int column = BlockY() * kThreads + ThreadIndex();
  if (column >= p.out.columns) return;
  const int chosen = p.weights.columns;
  float sum = 0;
  for (int choice = BlockX() * chosen; choice < (BlockX() + 1) * chosen; ++choice) {
    sum = fmaf(p.weights.data[choice], RowOf(p.results, choice)[column], sum);
  }
  RowOf(p.out, BlockX())[column] = sum;
}

struct GateParams {
  const float* gates;
  Tensor values;
};

TANDEM_KERNEL(kThreads) GateKernel(GateParams p) {
  FollowEarlierKernels();
  const int column = BlockY() * kThreads + ThreadIndex();
  if (column < p.values.columns) RowOf(p.values, BlockX())[column] *= Sigmoid(p.gates[BlockX()]);
}

LaunchShape ThreadForEach(Tensor values) {
  return {.x = values.rows, .y = DivideUp(values.columns, kThreads), .threads = kThreads};
}

class CudaExpertOps : public ExpertOps {
 public:
  explicit CudaExpertOps(Context& context) : context_(context) {}

  void Route(const Routing& routing, Tensor logits, const RouterTables& tables, bool choose,
             ExpertChoices choices) override {
    RunStep(context_,
            RouteStep{logits, choices, tables.bias.data, tables.scales.data, routing, choose});
  }

  void Activate(Tensor in, Tensor experts, const ExpertWeights& gate_up, Tensor order,
                Tensor inner) override {
    const int count = gate_up.matrices.shape().count;
    const Grouping grouping = GroupingIn(order, experts, count);
    RunStep(context_, GroupStep{experts.data, grouping, inner.rows, count});
    MultiplyExperts(context_, in, experts.columns,
                    static_cast<const DeviceMatrix&>(gate_up.matrices), gate_up.biases, grouping,
                    experts.rows, inner);
  }

  void Combine(Tensor inner, ExpertChoices choices, const ExpertWeights& down, Tensor order,
               Tensor scratch, Tensor out) override {
    MultiplyExperts(context_, inner, 1, static_cast<const DeviceMatrix&>(down.matrices),
                    down.biases, GroupingIn(order, choices.experts, down.matrices.shape().count),
                    out.rows, scratch);
    LaunchDependent(context_, CombineKernel, ThreadForEach(out), {scratch, choices.weights, out});
  }

  void GateRows(Tensor gates, Tensor values) override {
    LaunchDependent(context_, GateKernel, ThreadForEach(values), {gates.data, values});
  }

 private:
  // Lays the grouping of the choices in `experts` out in `memory`.
  Grouping GroupingIn(Tensor memory, Tensor experts, int expert_count) const {
    const int choices = experts.size();
    auto* order = reinterpret_cast<int*>(memory.data);
    const int batch_size = ExpertBatchSize(choices, expert_count);
    // An expert has at most one batch that is not full.
    const int batches = std::min(choices, expert_count + choices / batch_size);
    return {order, context_.expert_starts, reinterpret_cast<Batch*>(order + choices), batches,
            batch_size};
  }

  Context& context_;
};

}  // namespace

std::shared_ptr<ExpertOps> NewExpertOps(Context& context) {
  return std::make_shared<CudaExpertOps>(context);
}

}  // namespace tandem::cuda
