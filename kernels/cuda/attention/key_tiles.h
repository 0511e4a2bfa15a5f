#pragma once

// Brings tiles of one head's keys and values from the paged cache into shared memory.

#include "kernels/cuda/attention/attention_kernel.h"
#include "kernels/cuda/codes.h"
#include "kernels/cuda/shared_tile.h"

namespace tandem::cuda {

// What lies beyond the last key may be anything, so it comes as zeros.
template <int kDim>
class KeyTiles {
 public:
  static constexpr int kTileKeys = TileKeys(kDim);
  static constexpr int kValueDims = ValueDims(kDim);
  using KeyTile = SharedTile<kTileKeys, kDim>;
  using ValueTile = SharedTile<kTileKeys, kValueDims>;

  TANDEM_DEVICE KeyTiles(const AttentionParams& p, const DeviceRange& range, int end_key,
                         int kv_head, int first_value_dim)
      : p_(p), range_(range), end_key_(end_key), kv_head_(kv_head), first_dim_(first_value_dim) {}

  TANDEM_DEVICE KeyTile Keys(int tile, int plane) const {
    const int stage = p_.layout.fp8 ? 0 : tile & (p_.stages - 1);
    return {Shared<std::byte>() + (stage * p_.layout.planes + plane) * PlaneBytes(kDim)};
  }
  TANDEM_DEVICE ValueTile Values(int tile, int plane) const {
    return {Keys(tile, plane).data + KeyTile::kBytes};
  }

  // Starts a group of copies.
  TANDEM_DEVICE void Fetch(int tile) const {
    if (ThreadIndex() >= kFetchThreads) return;
    if (p_.layout.fp8) {
      TANDEM_KEEP_LOOP
      for (int first = 0; first < kTileKeys; first += kPageTokens) {
        const std::byte* page = Page(tile * kTileKeys + first);
        FetchCodes<kDim>(page + p_.layout.Slab(kv_head_, 0), 0, KeyCodes(tile), first);
        FetchCodes<kValueDims>(page + p_.layout.Slab(kv_head_, 1), first_dim_, ValueCodes(tile),
                               first);
      }
    } else {
      TANDEM_KEEP_LOOP
      for (int plane = 0; plane < p_.layout.planes; ++plane) {
        FetchPlane(tile, plane, Keys(tile, plane).data);
      }
    }
    CommitCopies();
  }

  // Starts copying a tile of keys in bfloat16, and after it the tile of values.
  TANDEM_DEVICE void FetchPlane(int tile, int plane, std::byte* to) const {
    constexpr int kPages = kTileKeys / kPageTokens;
    constexpr int kPlaneBytes = kPageTokens * kDim * sizeof(Half);
    const std::byte* pages[kPages];
    TANDEM_UNROLL
    for (int i = 0; i < kPages; ++i) pages[i] = Page(tile * kTileKeys + i * kPageTokens);
    const int slab_bytes = p_.layout.planes * kPlaneBytes;
    TANDEM_UNROLL
    for (int i = 0; i < kPages; ++i) {
      const int first = i * kPageTokens;
      const int tokens = end_key_ - tile * kTileKeys - first;
      const std::byte* keys = pages[i] + (2 * kv_head_ * slab_bytes + plane * kPlaneBytes);
      FetchPage(keys, tokens, KeyTile{to}, first);
      FetchPage(keys + slab_bytes + 2 * first_dim_, tokens, ValueTile{to + KeyTile::kBytes}, first);
    }
  }

  // Asks for the keys and values of these tiles to be brought into the L2 cache.
  TANDEM_DEVICE void Prefetch(int first_tile, int end_tile) const {
    const int position = first_tile * kTileKeys + ThreadIndex() * kPageTokens;
    if (position >= Min(end_tile * kTileKeys, end_key_)) return;
    PrefetchToL2(Page(position) + p_.layout.Slab(kv_head_, 0), 2 * p_.layout.slab_bytes());
  }

  // For an FP8 cache, once the tile's codes have come. Nothing is rounded.
  TANDEM_DEVICE void Widen(int tile) const {
    WidenCodes(KeyCodes(tile), end_key_ - tile * kTileKeys, Keys(tile, 0));
    WidenCodes(ValueCodes(tile), end_key_ - tile * kTileKeys, Values(tile, 0));
  }

 private:
  // The last page stands in for those after it.
  TANDEM_DEVICE const std::byte* Page(int position) const {
    return p_.pass.Page(p_.cache, range_, Min(position, end_key_ - 1));
  }

  // Each is [kTileKeys, its dimensions] codes, and then a scale for each key.
  TANDEM_DEVICE std::byte* KeyCodes(int tile) const {
    return Shared<std::byte>() + PlaneBytes(kDim) + (tile & 1) * CodeBytes(kDim);
  }
  TANDEM_DEVICE std::byte* ValueCodes(int tile) const {
    return KeyCodes(tile) + kTileKeys * (kDim + sizeof(float));
  }

  template <int kColumns>
  TANDEM_DEVICE static void FetchPage(const std::byte* from, int tokens,
                                      SharedTile<kTileKeys, kColumns> to, int first_key) {
    constexpr unsigned kPieces = kColumns / 8;
    constexpr int kTokensAtOnce = kFetchThreads / kPieces;
    const int column = ThreadIndex() % kPieces * 8;
    TANDEM_UNROLL
    for (int first = 0; first < kPageTokens; first += kTokensAtOnce) {
      const int token = first + ThreadIndex() / kPieces;
      if (kTokensAtOnce > kPageTokens && token >= kPageTokens) break;
      CopyAsync(to.At(token, column, first_key, 0), from + 2 * (token * kDim + column),
                token < tokens);
    }
  }

  template <int kColumns>
  TANDEM_DEVICE static void FetchCodes(const std::byte* slab, int first_dim, std::byte* to,
                                       int first_key) {
    constexpr unsigned kPieces = kColumns / 16;
    for (unsigned at = ThreadIndex(); at < kPageTokens * kPieces; at += kFetchThreads) {
      const int token = at / kPieces;
      const int column = at % kPieces * 16;
      CopyAsync(to + (first_key + token) * kColumns + column,
                slab + token * kDim + first_dim + column, true);
    }
    const int byte = 16 * ThreadIndex();
    if (byte >= kPageTokens * sizeof(float)) return;
    CopyAsync(to + kTileKeys * kColumns + first_key * sizeof(float) + byte,
              slab + kPageTokens * kDim + byte, true);
  }

  template <int kColumns>
  TANDEM_DEVICE static void WidenCodes(const std::byte* codes, int keys,
                                       SharedTile<kTileKeys, kColumns> to) {
    constexpr unsigned kPieces = kColumns / 8;
    const auto* scales = reinterpret_cast<const float*>(codes + kTileKeys * kColumns);
    for (unsigned at = ThreadIndex(); at < kTileKeys * kPieces; at += BlockThreads()) {
      const int key = at / kPieces;
      const float scale = key < keys ? scales[key] : 0;
      *to.At(key, at % kPieces * 8) = WidenEight(codes + 8 * at, scale);
    }
  }

  const AttentionParams& p_;
  const DeviceRange range_;
  const int end_key_;
  const int kv_head_;
  const int first_dim_;
};

}  // namespace tandem::cuda
