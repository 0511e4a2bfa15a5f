#pragma once

#include <string>

#include "absl/status/status.h"
#include "deploy/cli/server_link.h"
#include "proto/runtime/files.h"

namespace tandem {

struct BatchOptions {
  ServerChoice server;
  std::string input;
  std::string output;
  int concurrency = 0;  // 0 is enough to fill the server.
};

// `tandem batch`: appends a record to the output for each line of the input that has none yet.
absl::Status RunBatch(const BatchOptions& options);

// Runs one line of a batch, and prints its record. An error in the record is returned too.
absl::Status PrintRecord(const ServerChoice& server, const Json& line);

}  // namespace tandem
