#include "tests/emulator/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "tests/emulator/machine.h"

// Null unless the program runs under ASan.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" __attribute__((weak)) void __asan_poison_memory_region(const volatile void*, size_t);

namespace tandem::emulator {
namespace {

constexpr size_t kAddressSpace = size_t{1} << 40;
constexpr size_t kPage = 4096;  // Also the least gap between blocks.
constexpr size_t kMostPoisoned = 1 << 20;

size_t WholePages(size_t bytes) { return (bytes + kPage - 1) / kPage * kPage; }

void Poison(const std::byte* address, size_t bytes) {
  if (__asan_poison_memory_region != nullptr) __asan_poison_memory_region(address, bytes);
}

}  // namespace

DeviceMemory::DeviceMemory(size_t capacity)
    : capacity_(capacity),
      start_(static_cast<std::byte*>(mmap(nullptr, kAddressSpace, PROT_NONE,
                                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))) {
  if (start_ == MAP_FAILED) Fault("no address space for the device's memory");
  Poison(start_, kPage);
  end_ = kPage;
}

bool DeviceMemory::Take(size_t bytes) {
  if (bytes > available()) return false;
  used_ += bytes;
  return true;
}

void* DeviceMemory::Allocate(size_t bytes) {
  if (!Take(bytes)) return nullptr;
  const size_t room = WholePages(bytes) + kPage;
  if (end_ + room > kAddressSpace) Fault("the device's addresses are used up");
  std::byte* block = start_ + end_;
  Poison(block + bytes, room - bytes);
  end_ += room;
  blocks_[block] = bytes;
  return block;
}

void DeviceMemory::Free(void* block) {
  const auto found = blocks_.find(static_cast<std::byte*>(block));
  if (found == blocks_.end()) Fault("cudaFree of what is not allocated");
  madvise(block, WholePages(found->second), MADV_DONTNEED);
  Poison(found->first, std::min(found->second, kMostPoisoned));
  used_ -= found->second;
  blocks_.erase(found);
}

bool DeviceMemory::Contains(const void* address) const {
  return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(start_) < kAddressSpace;
}

bool DeviceMemory::Holds(const void* address, size_t bytes) const {
  const auto* first = static_cast<const std::byte*>(address);
  auto block = blocks_.upper_bound(first);
  if (block == blocks_.begin()) return false;
  --block;
  return first + bytes <= block->first + block->second;
}

void DeviceMemory::SetOpen(bool open) {
  // What lies before the first live block stays closed.
  if (blocks_.empty()) return;
  auto* first = const_cast<std::byte*>(blocks_.begin()->first);
  if (mprotect(first, start_ + end_ - first, open ? PROT_READ | PROT_WRITE : PROT_NONE) != 0) {
    Fault("the device's memory cannot be protected");
  }
}

void DeviceMemory::Fill(void* address, int value, size_t bytes) {
  const bool whole = value == 0 && reinterpret_cast<uintptr_t>(address) % kPage == 0;
  const size_t dropped = whole ? bytes / kPage * kPage : 0;
  madvise(address, dropped, MADV_DONTNEED);
  std::memset(static_cast<std::byte*>(address) + dropped, value, bytes - dropped);
}

}  // namespace tandem::emulator
