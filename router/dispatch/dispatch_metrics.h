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
// no text of any request, not even an error's, which may quote one. One thread at a time.
class DispatchMetrics {
 public:
  explicit DispatchMetrics(const DispatchClock& clock) : clock_(clock) {}
  // Waits until the log is written.
  ~DispatchMetrics();

  void CountTokens(Call& call, int tokens);
  void CountEnd(const Call& call, const absl::Status& status);

  // The totals, the replicas, and how many of the router's `calls` run and wait.
  v1::GetStatusResponse Describe(const std::list<Replica>& replicas, size_t calls) const;
  // In Prometheus's text format. `status` is the router's whole status. `for_trainers` gives vLLM's
  // metrics the labels without which TRL does not find them.
  std::string Page(const v1::GetStatusResponse& status, bool for_trainers) const;

 private:
  void Log(const Call& call, const absl::Status& status, const v1::Usage& usage);

  const DispatchClock& clock_;
  std::map<absl::StatusCode, uint64_t> requests_ = {{absl::StatusCode::kOk, 0}};
  uint64_t prompt_tokens_ = 0;
  uint64_t cached_tokens_ = 0;
  uint64_t output_tokens_ = 0;
  uint64_t drafted_tokens_ = 0;
  uint64_t accepted_tokens_ = 0;
  Histogram first_token_;
  Histogram between_tokens_;
  Histogram duration_;
  TaskPool log_writer_{1};  // A slow reader of the log must not hold up the requests.
};

}  // namespace tandem
