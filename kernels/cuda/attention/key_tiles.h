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
    for (int first = 0; first < kTileKeys; first += kPageTokens) {
      const int position = tile * kTileKeys + first;
      const std::byte* page = p_.pass.Page(p_.cache, range_, Min(position, end_key_ - 1));
      const std::byte* keys = page + p_.layout.Slab(kv_head_, 0);
      const std::byte* values = page + p_.layout.Slab(kv_head_, 1);
      if (p_.layout.fp8) {
        FetchCodes<kDim>(keys, 0, KeyCodes(tile), first);
        FetchCodes<kValueDims>(values, first_dim_, ValueCodes(tile), first);
        continue;
      }
      const int tokens = end_key_ - position;
      for (int plane = 0; plane < p_.layout.planes; ++plane) {
        const int skipped = 2 * plane * kPageTokens * kDim;
        FetchPage(keys + skipped, tokens, Keys(tile, plane), first);
        FetchPage(values + skipped + 2 * first_dim_, tokens, Values(tile, plane), first);
      }
    }
    CommitCopies();
  }

  // For an FP8 cache, once the tile's codes have come. Nothing is rounded.
  TANDEM_DEVICE void Widen(int tile) const {
    WidenCodes(KeyCodes(tile), end_key_ - tile * kTileKeys, Keys(tile, 0));
    WidenCodes(ValueCodes(tile), end_key_ - tile * kTileKeys, Values(tile, 0));
  }

 private:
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
    for (unsigned at = ThreadIndex(); at < kPageTokens * kPieces; at += BlockThreads()) {
      const int token = at / kPieces;
      const int column = at % kPieces * 8;
      CopyAsync(to.At(first_key + token, column), from + 2 * (token * kDim + column),
                token < tokens);
    }
  }

  template <int kColumns>
  TANDEM_DEVICE static void FetchCodes(const std::byte* slab, int first_dim, std::byte* to,
                                       int first_key) {
    constexpr unsigned kPieces = kColumns / 16;
    for (unsigned at = ThreadIndex(); at < kPageTokens * kPieces; at += BlockThreads()) {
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
      *to.At(key, at % kPieces * 8) = WidenEight(DType::kFloat8, codes + 8 * at, scale, 0);
    }
  }

  const AttentionParams& p_;
  const DeviceRange range_;
  const int end_key_;
  const int kv_head_;
  const int first_dim_;
};

}  // namespace tandem::cuda
