#pragma once

#include <atomic>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "deploy/cli/hub.h"
#include "deploy/cli/progress_bar.h"
#include "proto/model_files/hub_cache.h"

namespace tandem {

// The file's SHA-256. It is empty for a small file, which the hub lists by another hash.
std::string Sha256Of(const HubFile& file);

// Copies files of one commit from the hub to the cache. `hub` and `cache` must outlive it.
class SnapshotWriter {
 public:
  SnapshotWriter(const Hub& hub, const HubCache& cache, std::string commit)
      : hub_(hub), cache_(cache), commit_(std::move(commit)) {}

  // Fetches several files at a time, and stops them all at the first failure. The files' names
  // become paths in the snapshot, so they must be safe as such.
  absl::Status Add(std::vector<HubFile> files) const;

 private:
  // What one thread has for the file that it is fetching.
  struct FileTransfer {
    const HubFile& file;
    Hub& hub;
    ProgressBar& progress;
    const std::atomic<bool>& stopped;
  };

  std::filesystem::path Link(const HubFile& file) const;
  bool HasBlob(const HubFile& file) const;
  absl::Status RequireSpace(double bytes) const;
  absl::Status AddOne(const FileTransfer& transfer) const;
  absl::Status DownloadBlob(const FileTransfer& transfer,
                            const std::filesystem::path& partial) const;
  absl::Status Complete(const FileTransfer& transfer, const std::filesystem::path& partial) const;

  const Hub& hub_;
  const HubCache& cache_;
  const std::string commit_;
};

}  // namespace tandem
