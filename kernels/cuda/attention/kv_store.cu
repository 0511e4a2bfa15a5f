// The head norms, the rotation and the write to the cache, in one kernel.

#include "kernels/cuda/attention/kv_layout.h"
#include "kernels/cuda/codes.h"

namespace tandem::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kUsualHeadDim = 128;  // Wider heads take a kernel with more registers.

struct StoreParams {
  AttentionShape shape;
  HeadNorms norms;
  Tensor rotation;
  Tensor qkv;
  KvView cache;
  KvLayout layout;
  PassView pass;
};

// Each warp's shared memory: the head's values, its norm's weights and the row's rotation.
constexpr int kRunsOfAWarp = 3;

TANDEM_DEVICE void Normalize(const float* weight, float epsilon, int dim, float* head) {
  float squares = 0;
  for (int i = Lane(); i < dim; i += kWarpLanes) squares += head[i] * head[i];
  const float scale = 1 / sqrtf(WarpReduce(squares, Plus()) / static_cast<float>(dim) + epsilon);
  for (int i = Lane(); i < dim; i += kWarpLanes) head[i] = head[i] * scale * weight[i];
  SyncWarp();
}

TANDEM_DEVICE void Rotate(const float* rotation, int half, float* head) {
  for (int i = Lane(); i < half; i += kWarpLanes) {
    const float x = head[i];
    const float y = head[half + i];
    head[i] = x * rotation[i] - y * rotation[half + i];
    head[half + i] = y * rotation[i] + x * rotation[half + i];
  }
  SyncWarp();
}

// A warp for each head of each row. It works on a copy in shared memory, and loads all that it
// needs at once, so that it waits for memory only once.
template <int kDim>
TANDEM_KERNEL(kWarps* kWarpLanes)
StoreKernel(TANDEM_IN_PLACE StoreParams p) {
  LetLaterKernelsStart();
  const AttentionShape& shape = p.shape;
  const int row = BlockX();
  const int head = BlockY() * kWarps + Warp();
  const bool rotates = head < shape.heads + shape.kv_heads;
  const int dim = shape.head_dim;
  const DeviceRange range = p.pass.RangeOf(row);
  const int position = range.first_position + row - range.first_row;
  std::byte* page = p.pass.Page(p.cache, range, position);
  const float* weight =
      head < shape.heads ? p.norms.query.data : (rotates ? p.norms.key.data : p.norms.value.data);
  float loaded[kRunsOfAWarp][kDim / kWarpLanes];
  const auto load = [&](const float* from, int count, int run) {
    TANDEM_UNROLL
    for (int i = 0; i < kDim / kWarpLanes; ++i) {
      const int at = i * kWarpLanes + Lane();
      loaded[run][i] = at < count ? from[at] : 0;
    }
  };
  load(weight, weight != nullptr ? dim : 0, 1);
  AwaitEarlierKernels();
  if (head >= shape.heads + 2 * shape.kv_heads) return;
  float* given = RowOf(p.qkv, row) + head * dim;
  load(given, dim, 0);
  load(RowOf(p.rotation, row), p.rotation.columns, 2);
  float* values = Shared<float>() + Warp() * kRunsOfAWarp * kDim;
  TANDEM_UNROLL
  for (int i = 0; i < kRunsOfAWarp * kDim / kWarpLanes; ++i) {
    values[i * kWarpLanes + Lane()] = loaded[i / (kDim / kWarpLanes)][i % (kDim / kWarpLanes)];
  }
  SyncWarp();

  if (weight != nullptr) Normalize(values + kDim, p.norms.epsilon, dim, values);
  if (rotates) {
    Rotate(values + 2 * kDim, p.rotation.columns / 2, values);
    const bool grows = head < shape.heads && p.norms.query_growth.ActsAt(position);
    const float factor = grows ? p.norms.query_growth.FactorAt(position) : 1;
    for (int i = Lane(); i < dim; i += kWarpLanes) given[i] = values[i] * factor;
  }
  if (head < shape.heads) return;

  const int kind = (head - shape.heads) / shape.kv_heads;
  const int kv_head = (head - shape.heads) % shape.kv_heads;
  const int token = position % kPageTokens;
  std::byte* slab = page + p.layout.Slab(kv_head, kind);
  if (p.layout.fp8) {
    auto* codes = reinterpret_cast<uint8_t*>(slab);
    auto* scales = reinterpret_cast<float*>(slab + kPageTokens * p.layout.dim);
    return StoreFloat8(values, p.layout.dim, codes + token * p.layout.dim, scales + token);
  }
  for (int plane = 0; plane < p.layout.planes; ++plane) {
    auto* to = reinterpret_cast<uint32_t*>(slab) + (plane * kPageTokens + token) * p.layout.dim / 2;
    for (int i = Lane(); i < p.layout.dim / 2; i += kWarpLanes) {
      to[i] = PackPlane(values[2 * i], values[2 * i + 1], plane);
    }
  }
}

}  // namespace

void RotateAndStore(Context& context, const AttentionShape& shape, const HeadNorms& norms,
                    Tensor rotation, Tensor qkv, KvView cache) {
  const KvLayout layout = KvLayout::For(shape, context);
  const int room = layout.dim <= kUsualHeadDim ? kUsualHeadDim : kMaxHeadDim;
  LaunchDependent(context,
                  room == kUsualHeadDim ? StoreKernel<kUsualHeadDim> : StoreKernel<kMaxHeadDim>,
                  {.x = qkv.rows,
                   .y = DivideUp(shape.heads + 2 * shape.kv_heads, kWarps),
                   .threads = kWarps * kWarpLanes,
                   .shared_bytes = kWarps * kRunsOfAWarp * room * 4},
                  {shape, norms, rotation, qkv, cache, layout, context.pass});
}

}  // namespace tandem::cuda
