#include "deploy/cli/partial_files.h"

#include <algorithm>
#include <chrono>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "deploy/cli/cache_files.h"

namespace tandem {
namespace {

constexpr std::string_view kIncomplete = ".incomplete";
// Longer than a running download waits for the hub.
constexpr std::chrono::hours kAbandonedAfter(1);

struct PartialFile {
  std::filesystem::path path;
  std::string writer;  // Empty for the one file that older releases of huggingface_hub share.
  int64_t bytes;

  bool IsAbandoned() const {
    std::error_code error;
    const auto written = std::filesystem::last_write_time(path, error);
    const bool old = !error && decltype(written)::clock::now() - written > kAbandonedAfter;
    return old || writer.empty() || WriterHasEnded(writer);
  }
};

// The longest comes first.
std::vector<PartialFile> ListPartialFiles(const std::filesystem::path& blob) {
  std::vector<PartialFile> files;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(blob.parent_path(), ignored)) {
    const std::string name = entry.path().filename();
    std::string_view writer = name;
    if (absl::ConsumePrefix(&writer, blob.filename().string()) &&
        absl::ConsumeSuffix(&writer, kIncomplete)) {
      files.push_back({entry.path(), std::string(absl::StripPrefix(writer, ".")),
                       std::max<int64_t>(FileSize(entry.path()), 0)});
    }
  }
  std::ranges::sort(files, std::greater(), &PartialFile::bytes);
  return files;
}

}  // namespace

int64_t PartialBytes(const std::filesystem::path& blob) {
  const std::vector<PartialFile> files = ListPartialFiles(blob);
  return files.empty() ? 0 : files[0].bytes;
}

std::filesystem::path ClaimPartialFile(const std::filesystem::path& blob) {
  std::filesystem::path own = absl::StrCat(blob.string(), ".", WriterTag(), kIncomplete);
  const std::vector<PartialFile> files = ListPartialFiles(blob);
  if (files.empty() || files[0].path == own) return own;
  std::error_code ignored;  // If this fails, the download starts from an earlier byte.
  if (files[0].IsAbandoned()) {
    std::filesystem::rename(files[0].path, own, ignored);
  } else {
    std::filesystem::copy_file(files[0].path, own, ignored);
  }
  return own;
}

void RemovePartialFiles(const std::filesystem::path& blob) {
  std::error_code ignored;
  for (const PartialFile& file : ListPartialFiles(blob)) {
    // The tags of huggingface_hub have no hyphen, and its downloads fail if they lose their file.
    const bool ours = absl::StrContains(file.writer, '-');
    if (ours || file.IsAbandoned()) std::filesystem::remove(file.path, ignored);
  }
}

}  // namespace tandem
