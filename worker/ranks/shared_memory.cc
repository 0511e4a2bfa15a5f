#include "worker/ranks/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <random>
#include <string_view>

#include "absl/strings/str_cat.h"

namespace tandem {
namespace {

constexpr std::string_view kSharedNamePrefix = "/tandem-ranks-";

}  // namespace

std::unique_ptr<SharedMemory> SharedMemory::Create(size_t bytes) {
  std::random_device random;
  const std::string name =
      absl::StrCat(kSharedNamePrefix, std::uniform_int_distribution<uint64_t>()(random));
  const int descriptor = shm_open(name.c_str(), O_RDWR | O_CREAT | O_EXCL, S_IRUSR | S_IWUSR);
  if (descriptor < 0) return nullptr;
  std::unique_ptr<SharedMemory> memory(new SharedMemory());
  memory->name_ = name;
  // The pages are taken now, since a full /dev/shm would kill the process at their first use.
  if (posix_fallocate(descriptor, 0, static_cast<off_t>(bytes)) != 0) {
    close(descriptor);
    return nullptr;
  }
  return memory->Map(descriptor, bytes) ? std::move(memory) : nullptr;
}

std::unique_ptr<SharedMemory> SharedMemory::Open(const std::string& name, size_t bytes) {
  const int descriptor =
      name.starts_with(kSharedNamePrefix) ? shm_open(name.c_str(), O_RDWR, 0) : -1;
  if (descriptor < 0) return nullptr;
  std::unique_ptr<SharedMemory> memory(new SharedMemory());
  return memory->Map(descriptor, bytes) ? std::move(memory) : nullptr;
}

SharedMemory::~SharedMemory() {
  RemoveName();
  if (data_ != nullptr) munmap(data_, bytes_);
}

void SharedMemory::RemoveName() {
  if (!name_.empty()) shm_unlink(name_.c_str());
  name_.clear();
}

bool SharedMemory::Map(int descriptor, size_t bytes) {
  struct stat facts = {};
  const bool has_size = fstat(descriptor, &facts) == 0 && facts.st_size == bytes;
  void* mapped = has_size ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0)
                          : MAP_FAILED;
  close(descriptor);
  if (mapped == MAP_FAILED) return false;
  data_ = static_cast<std::byte*>(mapped);
  bytes_ = bytes;
  return true;
}

}  // namespace tandem
