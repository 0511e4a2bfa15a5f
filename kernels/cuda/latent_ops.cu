#include "kernels/cuda/latent_kernels.h"

namespace tandem::cuda {
namespace {

constexpr int kWarps = 4;

// Each kernel here gives a warp to each head of each row, and uses the parameters that it needs.
struct HeadParams {
  Heads in;
  Heads out;
  const float* weight;
  const float* bias;
  float epsilon;
  Tensor rotation;
  Pairing pairing;
  EntryCache cache;
  PassView pass;
  int planes;
};

// Calls body(row, head) for this warp's head, if it has one.
template <class Body>
TANDEM_DEVICE void ForOwnHead(const Heads& heads, Body body) {
  const int index = BlockX() * kWarps + Warp();
  if (index < heads.tensor.rows * heads.count) body(index / heads.count, index % heads.count);
}

TANDEM_KERNEL(kWarps* kWarpLanes) NormalizeHeadsKernel(HeadParams p) {
  ForOwnHead(p.in, [&](int row, int head) {
    const float* in = p.in.at(row, head);
    const auto average = [&](auto term) {
      float sum = 0;
      for (int i = Lane(); i < p.in.width; i += kWarpLanes) sum += term(in[i]);
      return WarpReduce(sum, Plus()) / static_cast<float>(p.in.width);
    };
    const float mean = p.bias != nullptr ? average([](float x) { return x; }) : 0;
    const float variance = average([&](float x) { return (x - mean) * (x - mean); });
    const float scale = 1 / sqrtf(variance + p.epsilon);
    for (int i = Lane(); i < p.in.width; i += kWarpLanes) {
      const float x = (in[i] - mean) * scale * (p.weight != nullptr ? p.weight[i] : 1);
      p.out.at(row, head)[i] = p.bias != nullptr ? x + p.bias[i] : x;
    }
  });
}

TANDEM_KERNEL(kWarps* kWarpLanes) RotateHeadsKernel(HeadParams p) {
  ForOwnHead(p.in, [&](int row, int head) {
    const float* turns = p.rotation.data != nullptr ? RowOf(p.rotation, row) : nullptr;
    for (int pair = Lane(); pair < p.in.width / 2; pair += kWarpLanes) {
      RotatePair(p.in.at(row, head), turns, p.pairing, p.in.width / 2, pair, p.out.at(row, head));
    }
  });
}

TANDEM_KERNEL(kWarps* kWarpLanes) GateHeadsKernel(HeadParams p) {
  ForOwnHead(p.in, [&](int row, int head) {
    for (int i = Lane(); i < p.out.width; i += kWarpLanes) {
      p.out.at(row, head)[i] *= Sigmoid(p.in.at(row, head)[i]);
    }
  });
}

TANDEM_KERNEL(kWarps* kWarpLanes) StoreEntriesKernel(HeadParams p) {
  ForOwnHead(p.in, [&](int row, int head) {
    const int position = p.pass.PositionOf(row);
    if (!p.cache.EndsAt(position)) return;
    const int32_t* pages = PageTableOf(p.pass, row);
    const int entry = position / p.cache.ratio;
    for (int i = Lane(); i < p.cache.width; i += kWarpLanes) {
      const float value = p.in.at(row, head)[i];
      if (p.planes == 2) {
        p.cache.Find<float>(pages, entry)[i] = value;
      } else {
        p.cache.Find<uint16_t>(pages, entry)[i] = static_cast<uint16_t>(PackBFloat16(value, 0));
      }
    }
  });
}

class CudaLatentOps : public LatentOps {
 public:
  explicit CudaLatentOps(Context& context) : context_(context) {}

  void Normalize(Heads in, Tensor weight, Tensor bias, float epsilon, Heads out) override {
    Run(NormalizeHeadsKernel, {in, out, weight.data, bias.data, epsilon});
  }

  void Rotate(Heads in, Tensor rotation, Pairing pairing, Heads out) override {
    Run(RotateHeadsKernel, {.in = in, .out = out, .rotation = rotation, .pairing = pairing});
  }

  void Gate(Heads gates, Heads values) override { Run(GateHeadsKernel, {gates, values}); }

  size_t BytesPerPage(const EntryCache& cache) const override {
    return cache.BytesPerPage(sizeof(uint16_t) * context_.planes());
  }

  void Store(Heads entries, const EntryCache& cache) override {
    Run(StoreEntriesKernel,
        {.in = entries, .cache = cache, .pass = context_.pass, .planes = context_.planes()});
  }

  void Select(Heads queries, Heads weights, const EntryCache& keys, Selection out) override {
    SelectEntries(context_, queries, weights, keys, out);
  }

  void Attend(const LatentAttendArgs& args) override { AttendToEntries(context_, args); }

 private:
  void Run(void (*kernel)(HeadParams), const HeadParams& p) {
    Launch(context_, kernel,
           {.x = DivideUp(p.in.tensor.rows * p.in.count, kWarps), .threads = kWarps * kWarpLanes},
           p);
  }

  Context& context_;
};

}  // namespace

std::shared_ptr<LatentOps> NewLatentOps(Context& context) {
  return std::make_shared<CudaLatentOps>(context);
}

}  // namespace tandem::cuda
