#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "deploy/cli/server_link.h"

namespace tandem {

// Reads standard input, and fails as soon as a signal comes or the link's private server ends.
class StandardInput {
 public:
  explicit StandardInput(ServerLink& link) : link_(link) {}

  // These give nothing at the end of the input. `while_waiting` is called many times a second.
  absl::StatusOr<std::optional<char>> ReadByte(const std::function<void()>& while_waiting = [] {});
  absl::StatusOr<std::optional<std::string>> ReadLine();

 private:
  ServerLink& link_;
  std::string buffer_;
  size_t taken_ = 0;  // How much of buffer_ has been returned.
};

}  // namespace tandem
