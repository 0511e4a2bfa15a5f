#pragma once

#include <cstddef>
#include <memory>
#include <string>

namespace tandem {

// A block of memory, at first zeros, that this user's processes on one host can map by its name.
class SharedMemory {
 public:
  // These give null if that is not possible.
  static std::unique_ptr<SharedMemory> Create(size_t bytes);
  static std::unique_ptr<SharedMemory> Open(const std::string& name, size_t bytes);

  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory();

  std::byte* data() const { return data_; }
  const std::string& name() const { return name_; }  // Empty unless this created it.
  // After this nobody else can open it, and it goes with the last process that has, however that
  // ends.
  void RemoveName();

 private:
  SharedMemory() = default;
  // Closes `descriptor`.
  bool Map(int descriptor, size_t bytes);

  std::string name_;
  std::byte* data_ = nullptr;
  size_t bytes_ = 0;
};

}  // namespace tandem
