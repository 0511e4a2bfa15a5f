#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace tandem {

class WeightFile;

// A tensor as its file's header describes it. Its bytes are known to lie inside that file.
struct StoredTensor {
  std::shared_ptr<const WeightFile> file;
  std::string type;
  std::vector<int64_t> shape;
  uint64_t offset;
  uint64_t bytes;

  // Reads row-major bytes from `start` on.
  absl::Status Read(uint64_t start, std::span<std::byte> out) const;
};

// The safetensors files of a model folder, single or sharded. They are read, not mapped, so that
// they do not count as the process's memory beside the packed weights.
class Safetensors {
 public:
  static absl::StatusOr<Safetensors> Open(const std::filesystem::path& folder);
  static absl::StatusOr<Safetensors> OpenFile(const std::filesystem::path& path);

  const std::map<std::string, StoredTensor>& tensors() const { return tensors_; }
  // Null if there is none.
  const StoredTensor* Find(const std::string& name) const;
  bool HasPrefix(const std::string& prefix) const;

 private:
  absl::Status AddFile(const std::filesystem::path& path);

  std::map<std::string, StoredTensor> tensors_;
};

}  // namespace tandem
