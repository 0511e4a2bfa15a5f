#include "deploy/cli/standard_input.h"

#include <unistd.h>

#include <cerrno>

#include "absl/status/status_macros.h"

namespace tandem {
namespace {

constexpr absl::Duration kInputPollInterval = absl::Milliseconds(50);

}  // namespace

absl::StatusOr<std::optional<char>> StandardInput::ReadByte(
    const std::function<void()>& while_waiting) {
  while (taken_ == buffer_.size()) {
    RETURN_IF_ERROR(link_.Check());
    while_waiting();
    if (!link_.interrupts().Wait({STDIN_FILENO}, kInputPollInterval)) continue;
    char bytes[4096];
    const ssize_t count = read(STDIN_FILENO, bytes, sizeof(bytes));
    if (count < 0) return absl::ErrnoToStatus(errno, "cannot read standard input");
    if (count == 0) return std::nullopt;
    buffer_.assign(bytes, count);
    taken_ = 0;
  }
  return buffer_[taken_++];
}

absl::StatusOr<std::optional<std::string>> StandardInput::ReadLine() {
  std::string line;
  while (true) {
    ASSIGN_OR_RETURN(const std::optional<char> byte, ReadByte());
    if (!byte && line.empty()) return std::nullopt;
    if (!byte || *byte == '\n') return line;
    line += *byte;
  }
}

}  // namespace tandem
