#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <string>
#include <utility>

#include "router/cluster/versions.h"
#include "router/dispatch/admission.h"
#include "router/dispatch/call_table.h"
#include "router/dispatch/class_pins.h"
#include "router/dispatch/placement.h"
#include "router/dispatch/time_limits.h"
#include "router/dispatch/waiting_calls.h"

namespace tandem {

// Puts calls on replicas, holds those that must wait for one, and migrates those whose replica is
// lost or leaving. ChooseReplica decides where a call goes. One thread at a time.
class Placer {
 public:
  // The references must outlive the placer.
  struct Context {
    std::list<Replica>& replicas;
    Versions& versions;
    CallTable& calls;
    const Admission& admission;
    const TimeLimits& time_limits;
    const DispatchClock& clock;
    std::string addresses;  // Where replicas are looked for, to be named in an error.
    // Ends a call that cannot be placed. It must call Remove.
    std::function<void(Call&, const absl::Status&)> fail;
  };

  explicit Placer(Context context) : context_(std::move(context)) {}

  uint64_t migrations() const { return migrations_; }

  // These try to place calls at once, and may fail them.
  // For a call that has just been prepared.
  void PlaceNew(Call& call);
  // For a call whose sequence was preempted or fell out of step.
  void PlaceAgain(Call& call);
  void PlaceWaiting();
  // Cheaper: does nothing unless a call waits only for a replica to be free.
  void PlaceHeldBack();

  // These take a call off its replica, to wait for the next PlaceWaiting.
  void Requeue(Call& call);
  // Also counts a migration, and has the call's replay paced.
  void Migrate(Call& call);

  // Moves the calls of replicas that are leaving to others of their class. A call that has nowhere
  // to go stays, and finishes where it is.
  void MoveOffLeavingReplicas();

  // The call's replica has sent a report for it.
  void OnReport(Call& call, const v1::Report& report);
  // Binds the other choices of the call's request to its numeric class for good.
  void KeepClass(const Call& call) { class_pins_.MakeFinal(*call.class_pin); }
  // If the call is waiting, takes it out of its group of suspects.
  void LeaveSuspectGroup(Call& call);
  // For a call that ends.
  void Remove(Call& call);

 private:
  PlacementResult Choose(const Call& call, bool from_leaving_replica);
  // A WaitingCalls::TryPlace.
  bool TryPlace(Call& call);
  // Fails a call that no replica can take now, unless it may wait for one that can.
  void FailOrKeepWaiting(Call& call, const absl::Status& refusal, DispatchTime now);
  void Attach(Call& call, Replica& replica);
  void Detach(Call& call);

  const Context context_;
  WaitingCalls waiting_;
  ClassPins class_pins_;
  uint64_t last_sequence_ = 0;
  uint64_t migrations_ = 0;
};

}  // namespace tandem
