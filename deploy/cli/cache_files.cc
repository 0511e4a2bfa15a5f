#include "deploy/cli/cache_files.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <fstream>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "proto/model_files/weight_hashes.h"

namespace tandem {
namespace {

// Names the set of processes among which ids are unique: one container, or none, of one boot.
std::string HostTag() {
  std::error_code ignored;
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  const std::string container = std::filesystem::read_symlink("/proc/self/ns/pid", ignored);
  return Sha256(boot + container).substr(0, 12);
}

}  // namespace

absl::Status CannotWrite(int error, const std::filesystem::path& path) {
  absl::Status status = absl::ErrnoToStatus(error, absl::StrCat("cannot write ", path.string()));
  return {status.code(),
          absl::StrCat(status.message(), "; ",
                       error == ENOSPC || error == EDQUOT ? "free some space or " : "",
                       "set HF_HUB_CACHE to another folder")};
}

absl::Status CreateParent(const std::filesystem::path& path) {
  std::error_code error;
  std::filesystem::create_directories(path.parent_path(), error);
  return error ? CannotWrite(error.value(), path) : absl::OkStatus();
}

absl::StatusOr<int> OpenToWrite(const std::filesystem::path& path) {
  RETURN_IF_ERROR(CreateParent(path));
  const int descriptor = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (descriptor < 0) return CannotWrite(errno, path);
  return descriptor;
}

absl::Status WriteAt(int descriptor, int64_t offset, std::string_view bytes,
                     const std::filesystem::path& path) {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(descriptor, bytes.data(), bytes.size(), offset);
    if (count < 0) return CannotWrite(errno, path);
    bytes.remove_prefix(count);
    offset += count;
  }
  return absl::OkStatus();
}

absl::Status Rename(const std::filesystem::path& from, const std::filesystem::path& to) {
  return rename(from.c_str(), to.c_str()) == 0 ? absl::OkStatus() : CannotWrite(errno, to);
}

absl::Status ReplaceFile(const std::filesystem::path& path, std::string_view text) {
  const std::filesystem::path draft = absl::StrCat(path.string(), ".", WriterTag());
  ASSIGN_OR_RETURN(const int descriptor, OpenToWrite(draft));
  const absl::Cleanup clean_up = [&] {
    close(descriptor);
    unlink(draft.c_str());
  };
  RETURN_IF_ERROR(WriteAt(descriptor, 0, text, path));
  return Rename(draft, path);
}

int64_t FileSize(const std::filesystem::path& path) {
  std::error_code error;
  const uintmax_t size = std::filesystem::file_size(path, error);
  return error ? -1 : static_cast<int64_t>(size);
}

absl::Status ReplaceWithLink(const std::filesystem::path& path,
                             const std::filesystem::path& target) {
  RETURN_IF_ERROR(CreateParent(path));
  const std::filesystem::path draft = absl::StrCat(path.string(), ".", WriterTag());
  const std::filesystem::path relative = target.lexically_relative(path.parent_path());
  unlink(draft.c_str());
  if (symlink(relative.c_str(), draft.c_str()) != 0) return CannotWrite(errno, path);
  return Rename(draft, path);
}

std::string WriterTag() { return absl::StrCat(HostTag(), "-", gettid()); }

bool WriterHasEnded(std::string_view tag) {
  pid_t thread = 0;
  if (!absl::ConsumePrefix(&tag, HostTag() + "-") || !absl::SimpleAtoi(tag, &thread)) return false;
  return thread > 0 && kill(thread, 0) != 0 && errno == ESRCH;
}

}  // namespace tandem
