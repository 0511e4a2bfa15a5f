#include "router/cluster/replica_set.h"

#include <set>
#include <utility>

#include "absl/log/log.h"
#include "absl/strings/str_cat.h"

namespace tandem {
namespace {

// A refused replica is asked again this often: it may have been replaced.
constexpr int kTicksPerRetry = 40;
// A replica that has not introduced itself gets a new connection this often, in case the old one
// was cut off without a word.
constexpr int kTicksToAwaitGreeting = 200;

absl::Status CheckProtocolVersion(const v1::ReplicaInfo& info) {
  const uint32_t theirs = info.protocol_version();
  const uint32_t ours = v1::PROTOCOL_VERSION_CURRENT;
  if (theirs == ours) return absl::OkStatus();
  const std::string fact = theirs == 0 ? "it names no protocol version"
                                       : absl::StrCat("it speaks protocol version ", theirs);
  return absl::FailedPreconditionError(absl::StrCat(fact, ", and this router speaks version ", ours,
                                                    "; run routers and workers of one release"));
}

}  // namespace

ReplicaSet::ReplicaSet(const std::vector<std::string>& targets, LinkOptions options,
                       std::chrono::milliseconds silence_limit, std::mutex& mutex,
                       Handlers handlers)
    : discovery_(targets),
      options_(std::move(options)),
      silence_ticks_(silence_limit / kTickPeriod),
      mutex_(mutex),
      handlers_(std::move(handlers)) {
  Reconcile();
}

void ReplicaSet::Close() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  for (Replica& replica : replicas_) replica.link = nullptr;
}

void ReplicaSet::Tick() {
  std::list<Replica> gone;
  {
    const std::lock_guard lock(mutex_);
    ++ticks_;
    Reconcile();
    for (auto next = replicas_.begin(); next != replicas_.end();) {
      const auto replica = next++;
      Watch(*replica);
      if (!replica->listed && !replica->info) gone.splice(gone.end(), replicas_, replica);
    }
  }
  for (Replica& replica : gone) replica.link = nullptr;
  for (const Replica& replica : replicas_) replica.link->Connect();
}

void ReplicaSet::Reconcile() {
  const std::vector<std::string> addresses = discovery_.addresses();
  if (addresses == std::exchange(addresses_, addresses)) return;
  std::set<std::string> missing(addresses.begin(), addresses.end());
  for (Replica& replica : replicas_) {
    const bool listed = missing.erase(replica.address) > 0;
    if (std::exchange(replica.listed, listed) != listed && replica.info)
      handlers_.on_change(replica);
  }
  for (const std::string& address : addresses) {
    if (missing.erase(address) == 0) continue;
    Replica& replica = replicas_.emplace_back(address);
    const auto on_lost = [this, &replica](const absl::Status& why) {
      const std::lock_guard lock(mutex_);
      Lose(replica, why.message(), /*died=*/replica.silent_ticks < silence_ticks_ / 3);
    };
    replica.link = std::make_unique<ReplicaLink>(
        address, options_,
        ReplicaLink::Handlers{std::bind_front(&ReplicaSet::OnResponse, this, std::ref(replica)),
                              on_lost});
  }
}

// Silence is counted in ticks, so time in which this process was itself stopped does not count.
void ReplicaSet::Watch(Replica& replica) {
  if (!replica.info) {
    const int period = replica.refusal.empty() ? kTicksToAwaitGreeting : kTicksPerRetry;
    if (ticks_ % period == 0) replica.link->Reset();
    return;
  }
  const bool silent = ++replica.silent_ticks > silence_ticks_;
  // Hanging up tells a draining worker that this router has all that it needs.
  if (!silent && !(replica.leaving() && replica.owners.empty())) return;
  replica.link->Reset();
  Lose(replica, silent ? "it has gone silent (see --worker-timeout-seconds)" : "", /*died=*/false);
}

void ReplicaSet::OnResponse(Replica& replica, v1::SessionResponse& response) {
  const std::lock_guard lock(mutex_);
  if (closing_) return;
  replica.silent_ticks = 0;
  if (response.has_replica() && !replica.info && replica.listed) Greet(replica, response.replica());
  if (!replica.info) return;
  for (const uint64_t mark : response.evicted_marks()) replica.marks.erase(mark);
  replica.marks.insert(response.cached_marks().begin(), response.cached_marks().end());
  if (response.has_heartbeat()) {
    const bool was_leaving = replica.leaving();
    replica.heartbeat = response.heartbeat();
    if (replica.leaving() != was_leaving) handlers_.on_change(replica);
  }
  for (const uint64_t sequence : response.left_passes()) replica.in_passes.erase(sequence);
  for (const uint64_t sequence : response.joined_passes()) {
    if (replica.owners.contains(sequence)) replica.in_passes.insert(sequence);
  }
  for (v1::Report& report : *response.mutable_reports()) {
    // A sequence that was closed may still report what it had run ahead on.
    const auto found = replica.owners.find(report.sequence());
    if (found != replica.owners.end()) handlers_.on_report(found->second, report);
  }
}

void ReplicaSet::Greet(Replica& replica, const v1::ReplicaInfo& info) {
  absl::Status verdict = CheckProtocolVersion(info);
  if (verdict.ok()) verdict = handlers_.admit(info);
  const std::string refusal(verdict.message());
  if (std::exchange(replica.refusal, refusal) != refusal && !refusal.empty()) {
    LOG(ERROR) << "refused the worker at " << replica.address << ": " << refusal;
  }
  if (!refusal.empty()) return;
  replica.info = info;
  // They may be large, and the rest is copied for each sequence.
  replica.info->clear_settings();
  replica.info->clear_weight_files();
  replica.process_id = info.process_id();
  replica.heartbeat.Clear();
  handlers_.on_change(replica);
}

void ReplicaSet::Lose(Replica& replica, std::string_view why, bool died) {
  if (!std::exchange(replica.info, std::nullopt) || closing_) return;
  if (!replica.leaving() || !replica.owners.empty()) {
    LOG(WARNING) << "lost the worker at " << replica.address << ": " << why;
  }
  handlers_.on_lost(replica, died);
  replica.marks.clear();
}

}  // namespace tandem
