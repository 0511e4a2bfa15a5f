#pragma once

#include <filesystem>
#include <string>
#include <utility>

#include "absl/status/statusor.h"

namespace tandem {

// The one folder from which routers may have a worker load files. Thread-safe.
class UpdatesFolder {
 public:
  // An empty `root` allows nothing.
  explicit UpdatesFolder(std::filesystem::path root) : root_(std::move(root)) {}

  struct Found {
    std::filesystem::path folder;  // Without links.
    std::string relative;          // The same, from the root.
  };

  // Finds the folder at `path`, which counts from the root. It and each of its files must lie
  // inside the root once all links are followed.
  absl::StatusOr<Found> Find(const std::string& path) const;

 private:
  const std::filesystem::path root_;
};

}  // namespace tandem
