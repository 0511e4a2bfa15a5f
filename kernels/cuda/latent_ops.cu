#include "kernels/cuda/latent_kernels.h"
#include "kernels/cuda/steps/steps.h"

namespace tandem::cuda {
namespace {

constexpr int kWarps = 4;

struct GateParams {
  Heads gates;
  Heads values;
};

// A warp for each head of each row.
TANDEM_KERNEL(kWarps* kWarpLanes) GateHeadsKernel(GateParams p) {
  FollowEarlierKernels();
  const int index = BlockX() * kWarps + Warp();
  const int row = index / p.gates.count;
  const int head = index % p.gates.count;
  if (row >= p.gates.tensor.rows) return;
  for (int i = Lane(); i < p.values.width; i += kWarpLanes) {
    p.values.at(row, head)[i] *= Sigmoid(p.gates.at(row, head)[i]);
  }
}

struct LoadPreviousParams {
  EntryCache cache;
  Tensor out;
  PassView pass;
  int planes;
};

// A block for each row.
TANDEM_KERNEL(kWarps* kWarpLanes) LoadPreviousKernel(LoadPreviousParams p) {
  FollowEarlierKernels();
  const int row = BlockX();
  const int previous = p.pass.PositionOf(row) - 1;
  const int32_t* pages = PageTableOf(p.pass, row);
  const void* entry = nullptr;
  if (previous >= 0 && p.planes == 2) {
    entry = p.cache.Find<float>(pages, previous);
  } else if (previous >= 0) {
    entry = p.cache.Find<uint16_t>(pages, previous);
  }
  const int width = entry != nullptr ? p.cache.width : 0;
  for (int i = ThreadIndex(); i < p.cache.width; i += BlockThreads()) {
    RowOf(p.out, row)[i] = EntryValue(entry, p.planes, width, i);
  }
}

class CudaLatentOps : public LatentOps {
 public:
  explicit CudaLatentOps(Context& context) : context_(context) {}

  void Normalize(Heads in, Tensor weight, Tensor bias, float epsilon, Heads out) override {
    RunStep(context_, NormalizeHeadsStep{in, out, weight.data, bias.data, epsilon});
  }

  void Rotate(Heads in, Tensor rotation, Pairing pairing, Heads out) override {
    RunStep(context_, RotateHeadsStep{in, out, rotation, pairing});
  }

  void Gate(Heads gates, Heads values) override {
    LaunchDependent(
        context_, GateHeadsKernel,
        {.x = DivideUp(gates.tensor.rows * gates.count, kWarps), .threads = kWarps * kWarpLanes},
        {gates, values});
  }

  size_t BytesPerPage(const EntryCache& cache) const override {
    return cache.BytesPerPage(sizeof(uint16_t) * context_.planes());
  }

  void Store(Heads entries, const EntryCache& cache) override {
    RunStep(context_, StoreEntriesStep{entries, cache, context_.pass, context_.planes()});
  }

  void LoadPrevious(const EntryCache& cache, Tensor out) override {
    LaunchDependent(context_, LoadPreviousKernel, {.x = out.rows, .threads = kWarps * kWarpLanes},
                    {cache, out, context_.pass, context_.planes()});
  }

  void Select(Heads queries, Heads weights, const EntryCache& keys, Selection out) override {
    SelectEntries(context_, queries, weights, keys, out);
  }

  void Attend(const LatentAttendArgs& args) override { AttendToEntries(context_, args); }

 private:
  Context& context_;
};

}  // namespace

std::shared_ptr<LatentOps> NewLatentOps(Context& context) {
  return std::make_shared<CudaLatentOps>(context);
}

}  // namespace tandem::cuda
