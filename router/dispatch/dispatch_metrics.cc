#include "router/dispatch/dispatch_metrics.h"

#include <future>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/str_cat.h"
#include "proto/fingerprint.h"
#include "proto/runtime/logging.h"

namespace tandem {
namespace {

double Seconds(DispatchTime::duration time) { return std::chrono::duration<double>(time).count(); }

v1::ReplicaState StateOf(const Replica& replica) {
  if (replica.takes_new_work()) return v1::REPLICA_STATE_READY;
  if (replica.ready()) {
    return replica.leaving() ? v1::REPLICA_STATE_DRAINING : v1::REPLICA_STATE_REFUSED;
  }
  return replica.refusal.empty() ? v1::REPLICA_STATE_UNREACHABLE : v1::REPLICA_STATE_REFUSED;
}

}  // namespace

DispatchMetrics::~DispatchMetrics() {
  std::promise<void> written;
  log_writer_.Post([&] { written.set_value(); });
  written.get_future().wait();
  log_writer_.Stop();
}

void DispatchMetrics::CountTokens(Call& call, int tokens) {
  if (tokens == 0) return;
  const DispatchTime now = clock_();
  output_tokens_ += tokens;
  if (call.replica != nullptr) call.replica->completion_tokens += tokens;
  if (call.first_token) {
    between_tokens_.Observe(Seconds(now - call.last_token) / tokens, tokens);
  } else {
    call.first_token = now;
    first_token_.Observe(Seconds(now - call.arrival));
  }
  call.last_token = now;
}

void DispatchMetrics::CountEnd(const Call& call, const absl::Status& status) {
  const v1::Usage& usage = call.progress.usage;
  ++requests_[status.code()];
  if (status.ok()) duration_.Observe(Seconds(clock_() - call.arrival));
  if (status.ok() || call.first_token) {
    prompt_tokens_ += usage.prompt_tokens();
    cached_tokens_ += usage.cached_tokens();
  }
  drafted_tokens_ += usage.drafted_tokens();
  accepted_tokens_ += usage.accepted_tokens();
  if (LogsAsJson()) Log(call, status, usage);
}

void DispatchMetrics::Log(const Call& call, const absl::Status& status, const v1::Usage& usage) {
  Json fields = {{"request_id", call.caller().request_id},
                 {"code", absl::StatusCodeToString(status.code())},
                 {"seconds", Seconds(clock_() - call.arrival)},
                 {"prompt_tokens", usage.prompt_tokens()},
                 {"cached_tokens", usage.cached_tokens()},
                 {"completion_tokens", usage.completion_tokens()},
                 {"accepted_tokens", usage.accepted_tokens()},
                 {"migrations", call.migrations}};
  if (call.first_token) fields["first_token_seconds"] = Seconds(*call.first_token - call.arrival);
  if (call.runner) fields["seed"] = call.generation().seed();
  if (call.was_placed) {
    fields["fingerprint"] = FingerprintWithAdapter(call.fingerprint, call.adapter_hash());
  }
  if (call.replica != nullptr) fields["replica"] = call.replica->address;
  log_writer_.Post([fields = std::move(fields)] { LogEvent("request", fields); });
}

v1::GetStatusResponse DispatchMetrics::Describe(const std::list<Replica>& replicas,
                                                size_t calls) const {
  size_t running = 0;
  for (const Replica& replica : replicas) running += replica.owners.size() - replica.unstarted;
  v1::GetStatusResponse status;
  status.set_running_requests(running);
  status.set_queued_requests(calls - running);
  status.set_prompt_tokens(prompt_tokens_);
  status.set_cached_tokens(cached_tokens_);
  status.set_completion_tokens(output_tokens_);
  status.set_drafted_tokens(drafted_tokens_);
  status.set_accepted_tokens(accepted_tokens_);
  for (const Replica& replica : replicas) {
    v1::ReplicaStatus& entry = *status.add_replicas();
    entry.set_address(replica.address);
    entry.set_state(StateOf(replica));
    entry.set_refusal(replica.ready() ? replica.lag : replica.refusal);
    entry.set_completion_tokens(replica.completion_tokens);
    if (!replica.ready()) continue;
    entry.set_fingerprint(replica.fingerprint);
    entry.set_queued_requests(replica.queue());
    entry.set_running_requests(replica.load() - replica.queue());
    entry.set_cache_tokens(replica.info->cache_tokens());
    entry.set_held_tokens(replica.heartbeat.held_tokens());
  }
  return status;
}

std::string DispatchMetrics::Page(const v1::GetStatusResponse& status, bool for_trainers) const {
  MetricsPage page;
  double held = 0;
  double room = 0;
  int ready = 0;
  int refused = 0;
  std::set<std::string> classes;
  for (const v1::ReplicaStatus& replica : status.replicas()) {
    held += replica.held_tokens();
    room += replica.cache_tokens();
    refused += replica.state() == v1::REPLICA_STATE_REFUSED ? 1 : 0;
    if (replica.state() != v1::REPLICA_STATE_READY) continue;
    ++ready;
    classes.insert(replica.fingerprint());
  }
  const double cache_use = room > 0 ? held / room : 0;
  if (for_trainers) {
    page.AddLoad(status.running_requests(), status.queued_requests(), cache_use,
                 {{"model_name", status.model()}});
    page.Gauge("vllm:cache_config_info", "The positions that all replicas' caches hold.", 1,
               {{"kv_cache_size_tokens", absl::StrCat(static_cast<int64_t>(room))}});
  } else {
    page.AddLoad(status.running_requests(), status.queued_requests(), cache_use);
  }
  page.Gauge("tandem_ready_replicas", "Replicas that take new requests.", ready);
  page.Gauge("tandem_numeric_classes", "Fingerprints among those replicas.", classes.size());
  page.Gauge("tandem_refused_replicas", "Replicas that answer, but are not used.", refused);
  for (const auto& [code, count] : requests_) {
    page.Counter("tandem_requests_total", "Requests that have ended, by gRPC status.", count,
                 {{"code", absl::StatusCodeToString(code)}});
  }
  page.Counter("tandem_prompt_tokens_total", "Prompt tokens that were served.", prompt_tokens_);
  page.Counter("tandem_cached_tokens_total", "Those found in a prefix cache.", cached_tokens_);
  page.Counter("tandem_completion_tokens_total", "Tokens committed.", output_tokens_);
  page.Counter("tandem_drafted_tokens_total", "Draft tokens verified.", drafted_tokens_);
  page.Counter("tandem_accepted_tokens_total", "Those that were right.", accepted_tokens_);
  page.Counter("tandem_migrations_total", "Moves of requests between replicas.",
               status.migrations());
  page.Add("tandem_first_token_seconds", "From arrival to the first token.", first_token_);
  page.Add("tandem_between_tokens_seconds", "From one token to the next.", between_tokens_);
  page.Add("tandem_request_seconds", "From arrival to the end, if that was OK.", duration_);
  return page.text();
}

}  // namespace tandem
