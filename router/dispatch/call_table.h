#pragma once

#include <cstddef>
#include <memory>

#include "absl/container/flat_hash_map.h"
#include "router/dispatch/call.h"
#include "router/dispatch/turn_executor.h"

namespace tandem {

// The calls that have not ended. It gives each at most one turn at a time, and a last turn when it
// ends. One thread at a time.
class CallTable {
 public:
  explicit CallTable(TurnExecutor& executor) : executor_(executor) {}

  size_t size() const { return calls_.size(); }
  // Gives the call its id.
  void Add(const std::shared_ptr<Call>& call);
  // Null if the call has ended.
  Call* Find(CallId id) const;
  Call& at(CallId id) const { return *calls_.at(id); }

  // `visit` may end the call that it is given.
  template <class Visit>
  void ForEach(Visit visit) {
    for (auto next = calls_.begin(); next != calls_.end();) {
      Call& call = *next->second;
      ++next;
      visit(call);
    }
  }

  // Sees to it that a turn begins after this moment.
  void RequestTurn(Call& call);
  // Returns what has gathered for the turn.
  static TurnInput BeginTurn(Call& call);
  // Not for a call's last turn.
  void EndTurn(Call& call, bool wants_another);

  // Takes the call out of the table. It lives on until its last turn has told its sink.
  void End(Call& call, const absl::Status& status);
  void EndLastTurn() { --last_turns_due_; }
  bool has_last_turns_due() const { return last_turns_due_ > 0; }

 private:
  TurnExecutor& executor_;
  absl::flat_hash_map<CallId, std::shared_ptr<Call>> calls_;
  CallId last_id_ = 0;
  int last_turns_due_ = 0;
};

}  // namespace tandem
