// The head norms, the rotation and the write to the cache, in one kernel.

#include "kernels/cuda/attention/kv_layout.h"
#include "kernels/cuda/codes.h"

namespace tandem::cuda {
namespace {

constexpr int kWarps = 4;

struct StoreParams {
  AttentionShape shape;
  HeadNorms norms;
  Tensor rotation;
  Tensor qkv;
  KvView cache;
  KvLayout layout;
  PassView pass;
};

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

// A warp for each head of each row. It works on a copy in shared memory.
TANDEM_KERNEL(kWarps* kWarpLanes) StoreKernel(StoreParams p) {
  const AttentionShape& shape = p.shape;
  const int row = BlockX();
  const int head = BlockY() * kWarps + Warp();
  if (head >= shape.heads + 2 * shape.kv_heads) return;
  const int dim = shape.head_dim;
  const DeviceRange range = p.pass.RangeOf(row);
  const int position = range.first_position + row - range.first_row;
  std::byte* page = p.pass.Page(p.cache, range, position);
  float* given = RowOf(p.qkv, row) + head * dim;
  float* values = Shared<float>() + Warp() * p.layout.dim;
  for (int i = Lane(); i < p.layout.dim; i += kWarpLanes) values[i] = i < dim ? given[i] : 0;
  SyncWarp();

  if (head < shape.heads + shape.kv_heads) {
    const float* weight = head < shape.heads ? p.norms.query.data : p.norms.key.data;
    if (weight != nullptr) Normalize(weight, p.norms.epsilon, dim, values);
    Rotate(RowOf(p.rotation, row), p.rotation.columns / 2, values);
    const bool grows = head < shape.heads && p.norms.query_growth.ActsAt(position);
    const float factor = grows ? p.norms.query_growth.FactorAt(position) : 1;
    for (int i = Lane(); i < dim; i += kWarpLanes) given[i] = values[i] * factor;
  } else if (p.norms.value.data != nullptr) {
    Normalize(p.norms.value.data, p.norms.epsilon, dim, values);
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
  Launch(context, StoreKernel,
         {.x = qkv.rows,
          .y = DivideUp(shape.heads + 2 * shape.kv_heads, kWarps),
          .threads = kWarps * kWarpLanes,
          .shared_bytes = kWarps * layout.dim * 4},
         {shape, norms, rotation, qkv, cache, layout, context.pass});
}

}  // namespace tandem::cuda
