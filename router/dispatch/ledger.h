#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <string>

#include "proto/runtime/metrics.h"
#include "router/dispatch/call.h"
#include "router/request/task_pool.h"

namespace tandem {

// What a router tells its operators: totals, latencies, and a log line for each request. It keeps
// no text, not even of errors, which may quote a request. One thread at a time.
class Ledger {
 public:
  // Waits until the log is written.
  ~Ledger();

  void CountTokens(Call& call, int tokens);
  void CountMigration() { ++migrations_; }
  void CountEnd(const Call& call, const absl::Status& status);

  // Fills in the totals and the replicas.
  void Describe(const std::list<Replica>& replicas, v1::GetStatusResponse& status) const;
  // In Prometheus's format, for a `status` that Describe has seen.
  std::string Metrics(const v1::GetStatusResponse& status) const;

 private:
  void Log(const Call& call, const absl::Status& status, const v1::Usage& usage);

  std::map<absl::StatusCode, uint64_t> requests_ = {{absl::StatusCode::kOk, 0}};
  uint64_t prompt_tokens_ = 0;
  uint64_t cached_tokens_ = 0;
  uint64_t output_tokens_ = 0;
  uint64_t drafted_tokens_ = 0;
  uint64_t accepted_tokens_ = 0;
  uint64_t migrations_ = 0;
  Histogram first_token_;
  Histogram between_tokens_;
  Histogram duration_;
  TaskPool log_writer_{1};  // A slow reader of the log must not hold up the streams.
};

}  // namespace tandem
