#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "engine/engine.h"
#include "proto/runtime/tls.h"
#include "worker/versions/version_options.h"

namespace tandem {

// How one worker process runs. A worker on its own is rank 0 of a group of one.
struct RankOptions {
  static constexpr int kMaxRanks = 256;

  int size() const { return stage_size * stages; }

  int stage_size = 1;  // Tensor-parallel ranks.
  int stages = 1;      // Of the pipeline.
  int rank = 0;
  std::string leader;  // HOST:PORT, where rank 0 waits for the others.
  double timeout_seconds = 10;
  // Where rank 0 serves routers.
  std::string host = "127.0.0.1";
  int port = -1;
  int admin_port = -1;
  std::shared_ptr<const TlsIdentity> tls;
  std::chrono::seconds stall_limit{3};
  std::chrono::seconds drain_limit{300};
  int dropped_kernels = 0;  // By this rank's check, for its metrics.
  uint64_t parameters = 1;  // That this rank will read, against which progress is shown.
  // Ranks with the same one draw on the same free memory. It is empty if this rank has a GPU.
  std::string memory_pool;
  VersionOptions versions;  // Only rank 0 needs them.
  // If set, rank 0 does this and ends, in place of serving.
  std::function<absl::Status(Engine&)> task;

  // Whether the options fit together. An error names the flags.
  absl::Status Check() const;
};

}  // namespace tandem
