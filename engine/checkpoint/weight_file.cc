#include "engine/checkpoint/weight_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

#include "absl/strings/str_cat.h"

namespace tandem {

absl::StatusOr<std::shared_ptr<const WeightFile>> WeightFile::Open(
    const std::filesystem::path& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return absl::ErrnoToStatus(errno, "cannot read " + path.string());
  return std::make_shared<const WeightFile>(path, descriptor);
}

WeightFile::~WeightFile() { close(descriptor_); }

absl::Status WeightFile::Read(uint64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t count = pread(descriptor_, out.data(), out.size(), offset);
    if (count == 0) return Truncated(offset + out.size());
    if (count < 0) return absl::ErrnoToStatus(errno, "cannot read " + path_.string());
    offset += count;
    out = out.subspan(count);
  }
  return absl::OkStatus();
}

uint64_t WeightFile::size() const { return lseek(descriptor_, 0, SEEK_END); }

absl::Status WeightFile::Truncated(uint64_t needed) const {
  return absl::DataLossError(absl::StrCat(path_.string(), " is truncated: it has ", size(),
                                          " bytes and needs ", needed, "; download it again"));
}

}  // namespace tandem
