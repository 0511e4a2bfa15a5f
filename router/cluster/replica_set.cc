#include "router/cluster/replica_set.h"

#include <set>
#include <utility>

#include "absl/log/log.h"
#include "absl/strings/str_cat.h"

namespace tandem {
namespace {

// A refused replica is asked again this often: it may have been replaced.
constexpr int kTicksPerRetry = 40;
// A replica that has sent no greeting gets a new connection this often, in case the old one
// was cut off with no notice.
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

void NoteInfo(const v1::ReplicaInfo& info, Replica& replica) {
  replica.info = info;
  replica.start_adapters = {info.adapters().begin(), info.adapters().end()};
  // These may be large, and `info` is copied for each sequence.
  replica.info->clear_settings();
  replica.info->clear_weight_files();
  replica.info->clear_adapters();
}

void NoteHoldings(v1::Holdings holdings, Replica& replica) {
  replica.holdings = std::move(holdings);
  replica.adapters.clear();
  for (const auto& [name, hash] : replica.start_adapters) replica.adapters.insert(hash);
  for (const v1::LoadResult& result : replica.holdings.adapters()) {
    if (result.code() == 0) replica.adapters.insert(result.version().hash());
  }
}

}  // namespace

ReplicaSet::ReplicaSet(const std::vector<std::string>& targets, LinkFactory new_link,
                       std::chrono::milliseconds timeout, Mutex& mutex, Handlers handlers)
    : discovery_(targets),
      new_link_(std::move(new_link)),
      timeout_ticks_(timeout / kTickPeriod),
      mutex_(mutex),
      handlers_(std::move(handlers)) {
  const MutexLock lock(mutex_);
  FollowDiscovery();
}

// Here and in Tick, links are destroyed with the mutex free, since they wait for their handlers.
void ReplicaSet::Close() {
  std::vector<std::unique_ptr<ReplicaLink>> links;
  {
    const MutexLock lock(mutex_);
    closed_ = true;
    for (Replica& replica : replicas_) links.push_back(std::move(replica.link));
  }
  links.clear();
}

void ReplicaSet::Tick() {
  std::list<Replica> removed;
  std::vector<ReplicaLink*> links;
  {
    const MutexLock lock(mutex_);
    ++ticks_;
    FollowDiscovery();
    for (auto next = replicas_.begin(); next != replicas_.end();) {
      const auto replica = next++;
      CheckSession(*replica);
      if (replica->listed || replica->ready()) {
        links.push_back(replica->link.get());
      } else {
        removed.splice(removed.end(), replicas_, replica);
      }
    }
  }
  for (Replica& replica : removed) replica.link = nullptr;
  for (ReplicaLink* link : links) link->Connect();
}

void ReplicaSet::FollowDiscovery() {
  std::vector<std::string> addresses = discovery_.addresses();
  if (addresses == addresses_) return;
  addresses_ = std::move(addresses);
  std::set<std::string> unknown(addresses_.begin(), addresses_.end());
  for (Replica& replica : replicas_) {
    const bool was_listed = replica.listed;
    replica.listed = unknown.erase(replica.address) > 0;
    if (replica.listed != was_listed && replica.ready()) handlers_.on_change(replica);
  }
  for (const std::string& address : addresses_) {
    if (unknown.erase(address) > 0) Add(address);
  }
}

void ReplicaSet::Add(const std::string& address) {
  Replica& replica = replicas_.emplace_back(address);
  replica.link = new_link_(
      address, {.on_response = std::bind_front(&ReplicaSet::OnResponse, this, std::ref(replica)),
                .on_lost = std::bind_front(&ReplicaSet::OnSessionEnded, this, std::ref(replica))});
}

// Silence is counted in ticks, so time in which this process was itself stopped does not count.
void ReplicaSet::CheckSession(Replica& replica) {
  if (!replica.ready()) {
    const int period = replica.refusal.empty() ? kTicksToAwaitGreeting : kTicksPerRetry;
    if (ticks_ % period == 0) replica.link->Reset();
    return;
  }
  ++replica.silent_ticks;
  const bool silent = replica.silent_ticks > timeout_ticks_;
  // Ending the session tells a draining worker that this router has all that it needs.
  const bool done_with = replica.leaving() && replica.owners.empty();
  if (!silent && !done_with) return;
  replica.link->Reset();
  const char* why = silent ? "it has gone silent (see --worker-timeout-seconds)" : "";
  MarkLost(replica, why, /*died=*/false);
}

void ReplicaSet::OnResponse(Replica& replica, v1::SessionResponse& response) {
  const MutexLock lock(mutex_);
  if (closed_) return;
  replica.silent_ticks = 0;
  if (!replica.ready()) {
    const bool greets = response.has_replica() && replica.listed;
    if (!greets || !OnGreeting(replica, response.replica())) return;
  }
  if (response.has_replica()) NoteInfo(response.replica(), replica);
  if (response.has_replica() || response.has_holdings()) {
    NoteHoldings(std::move(*response.mutable_holdings()), replica);
    handlers_.on_change(replica);
  }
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

void ReplicaSet::OnSessionEnded(Replica& replica, const absl::Status& why) {
  const MutexLock lock(mutex_);
  const bool was_heard_lately = replica.silent_ticks < timeout_ticks_ / 3;
  MarkLost(replica, why.message(), /*died=*/was_heard_lately);
}

bool ReplicaSet::OnGreeting(Replica& replica, const v1::ReplicaInfo& info) {
  absl::Status verdict = CheckProtocolVersion(info);
  if (verdict.ok()) verdict = handlers_.admit(info);
  // A refused replica is asked again and again, but each reason is logged once.
  LOG_IF(ERROR, !verdict.ok() && verdict.message() != replica.refusal)
      << "refused the worker at " << replica.address << ": " << verdict.message();
  replica.refusal = verdict.message();
  if (!verdict.ok()) return false;
  replica.process_id = info.process_id();
  replica.heartbeat.Clear();
  replica.wishes_serial = 0;
  return true;
}

void ReplicaSet::MarkLost(Replica& replica, std::string_view why, bool died) {
  if (!replica.ready() || closed_) return;
  replica.info.reset();
  const bool expected = replica.leaving() && replica.owners.empty();
  LOG_IF(WARNING, !expected) << "lost the worker at " << replica.address << ": " << why;
  handlers_.on_lost(replica, died);
  replica.marks.clear();
}

}  // namespace tandem
