#include "worker/versions/updates_folder.h"

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "proto/runtime/paths.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;

absl::Status LeadsOutside(const fs::path& path) {
  return absl::PermissionDeniedError(
      absl::StrCat(path.string(),
                   " leads out of the folder that updates may read (see "
                   "--updates-dir); put the files themselves there"));
}

absl::Status CheckEntriesStayInside(const fs::path& folder, const fs::path& root) {
  std::error_code error;
  for (fs::directory_iterator next(folder, error); !error && next != fs::end(next);
       next.increment(error)) {
    const fs::path& entry = next->path();
    std::error_code gone;  // A trainer may be renaming its files.
    if (next->is_symlink(gone) && !PathWithin(root, fs::canonical(entry, gone))) {
      return LeadsOutside(entry);
    }
    // Opening a pipe would wait for ever.
    if (next->is_other(gone)) {
      return absl::InvalidArgumentError(absl::StrCat(entry.string(), " is not a regular file"));
    }
  }
  return error ? absl::ErrnoToStatus(error.value(), "cannot list " + folder.string())
               : absl::OkStatus();
}

}  // namespace

absl::StatusOr<UpdatesFolder::Found> UpdatesFolder::Find(const std::string& path) const {
  if (root_.empty()) return absl::FailedPreconditionError("the worker has no --updates-dir");
  std::error_code error;
  const fs::path root = fs::canonical(root_, error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot open --updates-dir");
  // The refusal of a path outside must not tell whether it exists.
  const fs::path asked = root / path;
  if (!PathWithin(root, fs::weakly_canonical(asked, error))) return LeadsOutside(asked);
  const fs::path folder = fs::canonical(asked, error);
  if (error) return absl::NotFoundError(absl::StrCat("there is no folder ", asked.string()));
  const std::optional<fs::path> relative = PathWithin(root, folder);
  if (!relative) return LeadsOutside(asked);
  if (!fs::is_directory(folder, error)) {
    return absl::InvalidArgumentError(
        absl::StrCat(asked.string(), " is a file; give the folder that holds it"));
  }
  RETURN_IF_ERROR(CheckEntriesStayInside(folder, root));
  return Found{folder, relative->string()};
}

}  // namespace tandem
