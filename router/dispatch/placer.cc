#include "router/dispatch/placer.h"

#include <string_view>

#include "absl/strings/str_cat.h"
#include "proto/fingerprint.h"
#include "router/dispatch/quarantine.h"

namespace tandem {
namespace {

// The fingerprint of the numeric class that the call belongs to; empty while any class will do.
const std::string& ClassOf(const Call& call) {
  return call.has_rows ? call.fingerprint : call.class_pin->fingerprint;
}

void StopCountingAsUnstarted(Call& call) {
  if (call.unstarted) --call.replica->unstarted;
  call.unstarted = false;
}

void StopCountingReplay(Call& call) {
  call.replica->replay_tokens -= call.replay_tokens;
  call.replay_tokens = 0;
}

}  // namespace

void Placer::PlaceNew(Call& call) {
  PlaceAgain(call);
  if (!waiting_.Contains(call)) return;
  const absl::Status room = context_.admission.CheckQueue(call, waiting_.size());
  if (!room.ok()) context_.fail(call, room);
}

void Placer::PlaceAgain(Call& call) {
  Requeue(call);
  waiting_.PlaceOne(call, std::bind_front(&Placer::TryPlace, this));
}

void Placer::PlaceWaiting() { waiting_.PlaceAll(std::bind_front(&Placer::TryPlace, this)); }

void Placer::PlaceHeldBack() {
  if (waiting_.held_back()) PlaceWaiting();
}

void Placer::Requeue(Call& call) {
  Detach(call);
  call.waiting_since = context_.clock();
  waiting_.Add(call);
}

void Placer::Migrate(Call& call) {
  Requeue(call);
  ++call.migrations;
  ++migrations_;
  call.migrating = call.has_rows;
}

void Placer::MoveOffLeavingReplicas() {
  for (Replica& replica : context_.replicas) {
    if (!replica.leaving()) continue;
    for (const CallId id : replica.SortedOwners()) {
      Call& call = context_.calls.at(id);
      Replica* other = Choose(call, /*from_leaving_replica=*/true).replica;
      if (other == nullptr) continue;
      Migrate(call);
      if (!call.generation().client_is_behind()) Attach(call, *other);
    }
  }
}

void Placer::OnReport(Call& call, const v1::Report& report) {
  StopCountingAsUnstarted(call);
  if (report.rows().empty()) return;
  if (!call.has_rows) KeepClass(call);
  call.has_rows = true;
  call.migrating = false;
  if (call.replay_tokens == 0) return;
  StopCountingReplay(call);
  PlaceHeldBack();
}

void Placer::LeaveSuspectGroup(Call& call) {
  if (!waiting_.Contains(call)) return;
  waiting_.Remove(call);
  call.suspicion.group = 0;
  waiting_.Add(call);
}

void Placer::Remove(Call& call) {
  Detach(call);
  waiting_.Remove(call);
}

PlacementResult Placer::Choose(const Call& call, bool from_leaving_replica) {
  const Generation& generation = call.generation();
  const std::string& own_class = ClassOf(call);
  std::string_view required = generation.required_fingerprint();
  if (required.empty() && (from_leaving_replica || !generation.allows_other_class())) {
    required = own_class;
  }
  const auto check_fit = [&](const v1::ReplicaInfo& info) {
    return generation.CheckFits(info, call.progress.output_length());
  };
  const bool replays = call.migrating || from_leaving_replica;
  const bool is_new_request = !call.was_placed && own_class.empty();
  const SharedVersion& weights = call.class_pin->weights;
  return ChooseReplica(context_.replicas,
                       {.marks = generation.prompt_marks(),
                        .preferred_fingerprint = own_class,
                        .required_fingerprint = required,
                        .weights = weights ? weights->hash() : std::string_view(),
                        .adapter = call.adapter_hash(),
                        .check_fit = check_fit,
                        .max_queue = call.was_placed ? 0 : context_.admission.QueueLimitFor(call),
                        .replay_tokens = replays ? call.progress.length() : 0,
                        .suspect_group = call.suspicion.group,
                        .avoid_leaving = is_new_request || from_leaving_replica});
}

bool Placer::TryPlace(Call& call) {
  // It could not go on anyway, and need not hold up the calls behind it.
  if (call.generation().client_is_behind()) return true;
  const DispatchTime now = context_.clock();
  const SharedVersion& weights = call.class_pin->weights;
  if (weights == nullptr && context_.versions.holds_new_requests()) {
    call.waiting_since = now;
    return true;
  }
  if (weights != nullptr && context_.versions.IsGone(*weights)) {
    context_.fail(call, absl::UnavailableError("the request lost its replica, and the weights that "
                                               "it began on have been replaced; send it again"));
    return true;
  }
  const auto [replica, refusal] = Choose(call, /*from_leaving_replica=*/false);
  if (!refusal.ok()) {
    FailOrKeepWaiting(call, refusal, now);
    return true;
  }
  // Waiting for its turn on a replica that will take it does not count against the time limit.
  call.waiting_since = now;
  if (replica == nullptr) return false;
  Attach(call, *replica);
  return true;
}

void Placer::FailOrKeepWaiting(Call& call, const absl::Status& refusal, DispatchTime now) {
  const bool none_is_ready = absl::IsUnavailable(refusal);
  const bool lost_its_class = absl::IsFailedPrecondition(refusal) && !ClassOf(call).empty();
  // A request that has begun, in this call or in another, waits for a replica like the one it lost.
  const bool may_wait = call.was_placed || none_is_ready || lost_its_class;
  if (!may_wait) return context_.fail(call, refusal);
  if (!context_.time_limits.WaitedTooLong(call, now)) return;

  std::string message(refusal.message());
  if (none_is_ready) absl::StrAppend(&message, " at ", context_.addresses);
  if (lost_its_class && call.generation().required_fingerprint().empty()) {
    message = absl::StrCat("the request began in the numeric class ", ClassOf(call),
                           ", which has no ready replica; send it again, or set "
                           "allow_other_class to let it go on in another");
  }
  context_.fail(call, absl::UnavailableError(message));
}

// The order that opens the sequence is written by the call's next turn.
void Placer::Attach(Call& call, Replica& replica) {
  waiting_.Remove(call);
  CountPlacement(context_.replicas, replica);
  class_pins_.OnPlaced(*call.class_pin, replica.fingerprint);
  SharedVersion& weights = call.class_pin->weights;
  if (weights == nullptr) weights = context_.versions.UseWeights(replica);
  call.was_placed = true;
  call.fingerprint = replica.fingerprint;
  call.replica = &replica;
  call.sequence = ++last_sequence_;
  replica.owners[call.sequence] = call.id;
  call.unstarted = true;
  ++replica.unstarted;
  call.replay_tokens = call.migrating ? call.progress.length() : 0;
  replica.replay_tokens += call.replay_tokens;
  call.input.new_sequence =
      NewSequence{.id = call.sequence,
                  .replica = *replica.info,
                  .fingerprint = FingerprintWithAdapter(replica.fingerprint, call.adapter_hash()),
                  .weight_version = weights->label(),
                  .adapter_hash = std::string(call.adapter_hash()),
                  .cache_salt = call.cache_salt};
  Quarantine::Isolate(call, *call.input.new_sequence);
  context_.calls.RequestTurn(call);
}

void Placer::Detach(Call& call) {
  if (call.replica == nullptr) return;
  StopCountingAsUnstarted(call);
  StopCountingReplay(call);
  Quarantine::EndIsolation(call);
  class_pins_.OnDetached(*call.class_pin);
  call.input.new_sequence.reset();
  call.replica->Close(call.sequence);
  call.replica = nullptr;
}

}  // namespace tandem
