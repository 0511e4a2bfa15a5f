#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "kernels/cuda/stream.h"
#include "kernels/paged_cache.h"
#include "proto/sampling/host_device.h"

namespace tandem {
class ExpertOps;
class HyperOps;
class LatentOps;
class RecurrentOps;
}  // namespace tandem

namespace tandem::cuda {

class KernelTable;

inline constexpr int kArrivalCounters = 1 << 14;

TANDEM_HOST_DEVICE constexpr int DivideUp(int64_t count, int size) {
  return static_cast<int>((count + size - 1) / size);
}

// Rounds up a size that grows with the context, so that many steps in a row share one graph.
inline int Bucket(size_t count) { return static_cast<int>(std::bit_ceil(count)); }

// A RowRange in device memory.
struct DeviceRange {
  int first_row;
  int rows;
  int first_position;
  int first_page;  // Index into PassView::pages.
  int32_t slot;
  int held_rows;
};

// The current pass, for kernels. The pointers stay the same from one decode step to the next.
struct PassView {
  const DeviceRange* ranges = nullptr;  // [range_count]
  const int* row_ranges = nullptr;      // [rows], indices into `ranges`
  const int32_t* pages = nullptr;
  int range_count = 0;

  TANDEM_HOST_DEVICE DeviceRange RangeOf(int row) const { return ranges[row_ranges[row]]; }
  TANDEM_HOST_DEVICE int PositionOf(int row) const {
    const DeviceRange range = RangeOf(row);
    return range.first_position + row - range.first_row;
  }
  // The layer's part of the page that holds `position`.
  TANDEM_HOST_DEVICE std::byte* Page(const KvView& cache, const DeviceRange& range,
                                     int position) const {
    return cache.data + pages[range.first_page + position / kPageTokens] * cache.page_stride;
  }
};

// What the CUDA backend shares with its operations. It outlives them.
struct Context {
  Precision precision;
  Stream& stream;
  // Launches are planned from the next three. In a group they are the least of any rank's.
  int multiprocessors = 0;
  int max_shared_bytes = 0;  // For one block.
  // Device memory that any operation may use between its own kernels: 32 MiB or more.
  std::span<std::byte> workspace;
  int* arrivals = nullptr;       // [kArrivalCounters], for LastToArrive.
  int* expert_starts = nullptr;  // [kMaxExperts + 1], of the last Grouping.
  std::byte* library_scratch = nullptr;
  const KernelTable* kernels = nullptr;
  bool fp8_arithmetic = false;

  std::span<const RowRange> ranges;  // Of the current pass, on the host.
  PassView pass;
  uint64_t pass_number = 0;  // Counts from 1, so that an operation can stage data once in a pass.

  // How many bfloat16 planes an activation or a cached value is split into.
  int planes() const { return precision == Precision::kFloat32 ? 2 : 1; }
};

std::shared_ptr<ExpertOps> NewExpertOps(Context& context);
std::shared_ptr<HyperOps> NewHyperOps(Context& context);
std::shared_ptr<LatentOps> NewLatentOps(Context& context);
std::shared_ptr<RecurrentOps> NewRecurrentOps(Context& context);

}  // namespace tandem::cuda
