#include "kernels/cpu/arena.h"

#include <hwy/base.h>
#include <sys/mman.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/cpu/host.h"

namespace tandem::cpu {
namespace {

constexpr size_t kRegionBytes = size_t{256} << 20;
constexpr size_t kRegionsInAddressSpace = 64;
constexpr size_t kHugePageBytes = size_t{2} << 20;
constexpr size_t kAlignment = 128;

class Block : public Buffer {
 public:
  explicit Block(std::shared_ptr<std::byte> data) : data_(std::move(data)) {}
  std::byte* data() const override { return data_.get(); }

 private:
  std::shared_ptr<std::byte> data_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Buffer>> Arena::Allocate(size_t bytes) {
  bytes = hwy::RoundUpTo(bytes, kAlignment);
  if (region_ == nullptr || bytes > size_ - used_) {
    // Under a limit on the address space, the unused end of a region is lost to the cache.
    const size_t usual = std::min(kRegionBytes, AvailableAddressSpace() / kRegionsInAddressSpace);
    const size_t size = hwy::RoundUpTo(std::max({bytes, usual, size_t{1}}), kHugePageBytes);
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) {
      return absl::ResourceExhaustedError(absl::StrCat("cannot allocate ", bytes >> 20, " MiB"));
    }
    madvise(start, size, MADV_HUGEPAGE);  // Only advice: small pages work too.
    region_.reset(static_cast<std::byte*>(start), [size](std::byte* data) { munmap(data, size); });
    size_ = size;
    used_ = 0;
  }
  std::byte* data = region_.get() + std::exchange(used_, used_ + bytes);
  return std::make_unique<Block>(std::shared_ptr<std::byte>(region_, data));
}

}  // namespace tandem::cpu
