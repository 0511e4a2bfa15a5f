#include "deploy/cli/key_arguments.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"

namespace tandem {

void HideKeys(const std::vector<std::string>& keys, std::span<char*> argv) {
  for (char* const argument : argv) {
    const std::string_view text = argument;
    for (const std::string& key : keys) {
      if (text == key || text.ends_with("=" + key)) {
        std::fill_n(argument + text.size() - key.size(), key.size(), '*');
      }
    }
  }
}

absl::Status CheckKeys(const std::vector<std::string>& keys) {
  for (const std::string& key : keys) {
    if (key.empty()) {
      return absl::InvalidArgumentError("--api-key is empty; leave it out to let everyone in");
    }
    if (!std::ranges::all_of(key, absl::ascii_isgraph) || key.find_first_of("#\"'") == 0) {
      return absl::InvalidArgumentError(
          "--api-key must be one word of printable ASCII that begins with neither # nor a quote");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<int> WriteKeysToMemory(const std::vector<std::string>& keys) {
  const std::string text = absl::StrJoin(keys, "\n");
  const int file = memfd_create("api-keys", MFD_CLOEXEC);
  if (file >= 0 && pwrite(file, text.data(), text.size(), 0) == std::ssize(text)) return file;
  absl::Status failure = absl::ErrnoToStatus(errno, "cannot pass --api-key to the router");
  if (file >= 0) close(file);
  return failure;
}

}  // namespace tandem
