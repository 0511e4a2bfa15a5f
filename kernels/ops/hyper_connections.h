#pragma once

// Hyper-connections, and the sliding state of windowed and compressed attention.

#include <cstddef>
#include <cstdint>

#include "kernels/paged_cache.h"
#include "kernels/tensor.h"
#include "proto/sampling/host_device.h"

namespace tandem {

inline constexpr int kMaxStreams = 4;

// How a row's n residual streams X feed a sublayer and take its output back. With m the row's
// mixing logits, which are a product with X / sqrt(mean(X^2) + norm_epsilon):
//
//   pre[i]  = sigmoid(scale[0] * m[i] + base[i]) + epsilon
//   post[j] = 2 * sigmoid(scale[1] * m[n + j] + base[n + j])
//   M[i][j] = softmax over j of (scale[2] * m[k] + base[k]) + epsilon, where k = 2n + n * i + j
//
// M's columns are then divided by their sums plus epsilon, and after that its rows and its columns
// in turn, until the columns have been `iterations` times.
struct StreamMixing {
  int streams = 0;
  int iterations = 0;
  float epsilon = 0;
  float norm_epsilon = 0;
  Tensor base;   // [1, n * (n + 2)], or [1, n] where only `pre` is wanted
  Tensor scale;  // [1, 3], or [1, 1] likewise
};

// A sequence's last `span` rows, in its slot. Position p lies in place p % span.
struct Ring {
  SlotView slots;
  int span = 0;
  int width = 0;
  bool exact = false;  // Float32, even where the backend's caches are bfloat16.
  // If set, ListWindow takes ranges of this many rows, and each row sees the whole ring and its
  // whole range, as those of a draft's block do.
  int block = 0;

  TANDEM_HOST_DEVICE int listed() const { return span + block; }
  // The last position that ListWindow lists for a row.
  TANDEM_HOST_DEVICE int LastListed(int first_position, int position) const {
    return block > 0 ? first_position + block - 1 : position;
  }
  bool IsFloat32(Precision precision) const { return exact || precision == Precision::kFloat32; }
  size_t Bytes(Precision precision) const {
    const size_t size = SizeOf(IsFloat32(precision) ? DType::kFloat32 : DType::kBFloat16);
    return (size * span * width + 63) / 64 * 64;
  }

  template <class Element>
  TANDEM_HOST_DEVICE Element* Find(int32_t slot, int position) const {
    return reinterpret_cast<Element*>(slots.data + slot * slots.slot_stride) +
           static_cast<size_t>(position % span) * width;
  }
};

// Each run of `ratio` tokens is pooled into one entry. A token gives values and then as many gates.
// With `overlap` each of those has two halves: the first goes to the next run's entry, and the
// second to its own.
struct Pooling {
  int ratio = 0;
  bool overlap = false;
  Tensor gate_bias;  // [ratio, gates], by place in the run

  // The tokens that an entry reads.
  TANDEM_HOST_DEVICE int span() const { return overlap ? 2 * ratio : ratio; }
};

// All addresses are in the backend's memory. The operations on rings work on the rows of the pass.
// They read earlier positions from the ring, so Remember comes after whatever reads it.
class HyperOps {
 public:
  virtual ~HyperOps() = default;

  // out = sum over i of pre[i] * X[i]. `streams` is [rows, n * out.columns]. `products` is
  // [rows, any number of parts * base.columns]: summed in order, the parts are the mixing logits
  // before their norm. Unless it is empty, `routes` [rows, n + n * n] gets post and then M.
  virtual void Collapse(const StreamMixing& mixing, Tensor streams, Tensor products, Tensor routes,
                        Tensor out) = 0;
  // X[j] = post[j] * y + sum over i of M[i][j] * X[i], for every j at once.
  virtual void Expand(Tensor y, Tensor routes, Tensor streams) = 0;

  // Bytes that the ring needs in each slot, a multiple of 64.
  virtual size_t BytesPerSlot(const Ring& ring) const = 0;
  // Puts the rows that are not held into their sequence's ring.
  virtual void Remember(Tensor rows, const Ring& ring) = 0;

  // Writes `addresses` [rows, ring.listed()]: for each row, where the keys of the positions that
  // it sees lie, oldest first, with null for those before the sequence. The ring is not exact.
  // The pass's own keys are copied, rounded like the ring's, to `copies`, of the size of `keys`.
  virtual void ListWindow(Tensor keys, const Ring& ring, Tensor copies, const void** addresses) = 0;

  // A row that ends a run gets its entry: in each column, the mean of the values weighted by the
  // softmax of their gates. Other rows get zeros. `ring` is exact and spans pooling.span().
  virtual void Pool(const Pooling& pooling, Tensor tokens, const Ring& ring, Tensor out) = 0;
};

}  // namespace tandem
