#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/tensor.h"

namespace tandem {

class WeightFile;

// A tensor in a file, whose size is known to match its shape and to lie inside that file.
struct StoredTensor {
  DType type;
  const WeightFile* file;
  uint64_t offset;

  // Reads row-major bytes from `start` on.
  absl::Status Read(uint64_t start, std::span<std::byte> out) const;
};

// The safetensors files of a model folder, single or sharded. They are read, not mapped, so that
// they do not count as the process's memory beside the packed weights.
class Checkpoint {
 public:
  static absl::StatusOr<Checkpoint> Open(const std::filesystem::path& folder);

  // Fails, naming the tensor, unless it exists with this shape and a floating-point type.
  absl::StatusOr<StoredTensor> Find(const std::string& name,
                                    const std::vector<int64_t>& shape) const;

 private:
  struct Entry {
    std::shared_ptr<const WeightFile> file;
    std::string type;
    std::vector<int64_t> shape;
    uint64_t offset;
    uint64_t bytes;
  };

  absl::Status AddFile(const std::filesystem::path& path);

  std::filesystem::path folder_;
  std::map<std::string, Entry> entries_;
};

}  // namespace tandem
