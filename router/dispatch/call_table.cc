#include "router/dispatch/call_table.h"

#include <utility>

namespace tandem {

void CallTable::Add(const std::shared_ptr<Call>& call) {
  call->id = ++last_id_;
  calls_.emplace(call->id, call);
}

Call* CallTable::Find(CallId id) const {
  const auto found = calls_.find(id);
  return found != calls_.end() ? found->second.get() : nullptr;
}

void CallTable::RequestTurn(Call& call) {
  call.wants_turn = true;
  if (call.has_turn) return;
  call.has_turn = true;
  executor_.Post(call);
}

TurnInput CallTable::BeginTurn(Call& call) {
  call.wants_turn = false;
  TurnInput input = std::exchange(call.input, {});
  input.migrations = call.migrations;
  return input;
}

void CallTable::EndTurn(Call& call, bool wants_another) {
  call.has_turn = false;
  if (call.wants_turn || wants_another) RequestTurn(call);
}

void CallTable::End(Call& call, const absl::Status& status) {
  call.end = status;
  ++last_turns_due_;
  RequestTurn(call);  // The executor now shares ownership of the call.
  calls_.erase(call.id);
}

}  // namespace tandem
