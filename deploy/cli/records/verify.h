#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "deploy/cli/server_link.h"

namespace tandem {

struct VerifyOptions {
  ServerChoice server;
  std::string records;
  int concurrency = 0;  // 0 is enough to fill the server.
};

// These are the exit codes of `tandem verify`.
enum class Verdict { kAllEqual = 0, kSomeDiffer = 1, kOtherClass = 2, kNone = 3 };

// `tandem verify`: has the server repeat each recorded answer, and prints those that differ.
absl::StatusOr<Verdict> Verify(const VerifyOptions& options);

}  // namespace tandem
