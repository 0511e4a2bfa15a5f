#include "kernels/cpu/arena.h"

#include <hwy/base.h>
#include <sys/mman.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/cpu/host.h"

namespace tandem::cpu {
namespace {

constexpr size_t kRegionBytes = size_t{256} << 20;
constexpr size_t kRegionsInAddressSpace = 64;
constexpr size_t kHugePageBytes = size_t{2} << 20;
constexpr size_t kAlignment = 128;

}  // namespace

struct Arena::Region {
  Region(std::byte* start, size_t size) : start(start), size(size), blocks(size / kHugePageBytes) {}
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region() { munmap(start, size); }

  std::byte* const start;
  const size_t size;
  size_t used = 0;
  std::vector<int> blocks;  // How many lie on each huge page.
};

class Arena::Block : public Buffer {
 public:
  Block(std::shared_ptr<Region> region, size_t bytes)
      : region_(std::move(region)),
        offset_(std::exchange(region_->used, region_->used + bytes)),
        end_page_(hwy::DivCeil(offset_ + bytes, kHugePageBytes)) {
    for (size_t page = first_page(); page < end_page_; ++page) ++region_->blocks[page];
  }
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;

  ~Block() override {
    for (size_t page = first_page(); page < end_page_; ++page) {
      const bool more_may_come = (page + 1) * kHugePageBytes > region_->used;
      if (--region_->blocks[page] > 0 || more_may_come) continue;
      madvise(region_->start + page * kHugePageBytes, kHugePageBytes, MADV_DONTNEED);
    }
  }

  std::byte* data() const override { return region_->start + offset_; }

 private:
  size_t first_page() const { return offset_ / kHugePageBytes; }

  const std::shared_ptr<Region> region_;
  const size_t offset_;
  const size_t end_page_;
};

absl::StatusOr<std::unique_ptr<Buffer>> Arena::Allocate(size_t bytes) {
  bytes = hwy::RoundUpTo(bytes, kAlignment);
  if (region_ == nullptr || bytes > region_->size - region_->used) {
    // Under a limit on the address space, the unused end of a region is lost to the cache.
    const size_t usual = std::min(kRegionBytes, AvailableAddressSpace() / kRegionsInAddressSpace);
    const size_t size = hwy::RoundUpTo(std::max({bytes, usual, size_t{1}}), kHugePageBytes);
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) {
      return absl::ResourceExhaustedError(absl::StrCat("cannot allocate ", bytes >> 20, " MiB"));
    }
    madvise(start, size, MADV_HUGEPAGE);  // Only advice: small pages work too.
    region_ = std::make_shared<Region>(static_cast<std::byte*>(start), size);
  }
  return std::make_unique<Block>(region_, bytes);
}

}  // namespace tandem::cpu
