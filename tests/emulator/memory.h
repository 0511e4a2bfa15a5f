#pragma once

#include <cstddef>
#include <map>

namespace tandem::emulator {

// The device's memory. The host can touch it only while it is open, and under ASan so can kernels
// only within a live block. Addresses are never used twice.
class DeviceMemory {
 public:
  explicit DeviceMemory(size_t capacity);

  size_t capacity() const { return capacity_; }
  size_t available() const { return capacity_ - used_; }

  // Null if there is too little.
  void* Allocate(size_t bytes);
  void Free(void* block);
  // Counts bytes as used, with no address. Returns false if there are too few.
  bool Take(size_t bytes);
  void GiveBack(size_t bytes) { used_ -= bytes; }

  bool Contains(const void* address) const;
  // Whether the bytes lie within one live block.
  bool Holds(const void* address, size_t bytes) const;
  void SetOpen(bool open);
  // Large runs of zeros take no real memory.
  static void Fill(void* address, int value, size_t bytes);

 private:
  const size_t capacity_;
  std::byte* start_;
  size_t end_ = 0;  // Of the addresses given out.
  size_t used_ = 0;
  std::map<const std::byte*, size_t> blocks_;
};

}  // namespace tandem::emulator
