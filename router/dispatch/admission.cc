#include "router/dispatch/admission.h"

#include "absl/strings/str_cat.h"

namespace tandem {

void Admission::OnRegistered(const Call& call) {
  ++calls_;
  calls_by_key_.Add(call.key);
}

void Admission::OnPrepared(Call& call) {
  call.queued = true;
  queued_by_key_.Add(call.key);
}

void Admission::OnStarted(Call& call) {
  if (call.queued) queued_by_key_.Remove(call.key);
  call.queued = false;
}

void Admission::OnEnded(Call& call) {
  OnStarted(call);  // Either way it leaves the queue.
  --calls_;
  calls_by_key_.Remove(call.key);
}

absl::Status Admission::CheckRoom(uint64_t key) const {
  if (draining_) return absl::UnavailableError("the router is shutting down");
  if (calls_ <= limits_.max_requests) return absl::OkStatus();
  if (limits_.has_api_keys && calls_by_key_.WithinShare(key, limits_.max_requests)) {
    return absl::OkStatus();
  }
  return absl::ResourceExhaustedError(absl::StrCat(
      "the server is overloaded: it has ", limits_.max_requests, " requests (see --max-requests)"));
}

absl::Status Admission::CheckQueue(const Call& call, size_t waiting) const {
  const int limit = QueueLimitFor(call);
  if (limit == 0 || waiting <= limit) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat(
      "the server is overloaded: ", limit, " requests wait for a replica (see --max-queue)"));
}

int Admission::QueueLimitFor(const Call& call) const {
  const bool within_share =
      limits_.has_api_keys && queued_by_key_.WithinShare(call.key, limits_.max_queue);
  return within_share ? 0 : limits_.max_queue;
}

}  // namespace tandem
