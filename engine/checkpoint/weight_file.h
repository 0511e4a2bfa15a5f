#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <utility>

#include "absl/status/statusor.h"

namespace tandem {

// An open file of weights. Errors name its path. Thread-safe.
class WeightFile {
 public:
  static absl::StatusOr<std::shared_ptr<const WeightFile>> Open(const std::filesystem::path& path);

  // Takes over `descriptor`.
  WeightFile(std::filesystem::path path, int descriptor)
      : path_(std::move(path)), descriptor_(descriptor) {}
  WeightFile(const WeightFile&) = delete;
  WeightFile& operator=(const WeightFile&) = delete;
  ~WeightFile();

  absl::Status Read(uint64_t offset, std::span<std::byte> out) const;
  uint64_t size() const;
  // The error for a file that should have `needed` bytes.
  absl::Status Truncated(uint64_t needed) const;

 private:
  std::filesystem::path path_;
  int descriptor_;
};

}  // namespace tandem
