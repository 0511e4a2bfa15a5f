#include "router/dispatch/waiting_calls.h"

#include <algorithm>
#include <deque>
#include <tuple>

namespace tandem {

WaitingCalls::QueueId WaitingCalls::QueueOf(const Call& call) {
  const uint64_t group = call.suspicion.group;
  return {group, group != 0 ? 0 : call.key};
}

bool WaitingCalls::Contains(const Call& call) const {
  const auto queue = queues_.find(QueueOf(call));
  return queue != queues_.end() && queue->second.calls.contains(call.id);
}

void WaitingCalls::Add(Call& call) {
  if (queues_[QueueOf(call)].calls.emplace(call.id, &call).second) ++size_;
}

void WaitingCalls::Remove(const Call& call) {
  const auto queue = queues_.find(QueueOf(call));
  if (queue == queues_.end() || queue->second.calls.erase(call.id) == 0) return;
  --size_;
  queue->second.last_served = ++removals_;
  if (queue->second.calls.empty()) queues_.erase(queue);
}

bool WaitingCalls::held_back() const {
  return std::ranges::any_of(queues_, [](const auto& queue) { return queue.second.held_back; });
}

void WaitingCalls::PlaceOne(Call& call, TryPlace place) {
  const QueueId id = QueueOf(call);
  if (!queues_.at(id).held_back && !place(call)) queues_.at(id).held_back = true;
}

void WaitingCalls::PlaceAll(TryPlace place) {
  struct Cursor {
    QueueId queue;
    uint64_t last_call = 0;
  };
  std::deque<Cursor> cursors;
  for (auto& [id, queue] : queues_) {
    queue.held_back = false;
    cursors.push_back({id});
  }
  // Suspects go first, since they need a replica to themselves.
  std::ranges::sort(cursors, {}, [&](const Cursor& cursor) {
    return std::tuple(cursor.queue.first == 0, queues_.at(cursor.queue).last_served, cursor.queue);
  });
  for (; !cursors.empty(); cursors.pop_front()) {
    const Cursor cursor = cursors.front();
    const auto queue = queues_.find(cursor.queue);
    if (queue == queues_.end()) continue;
    const auto next = queue->second.calls.upper_bound(cursor.last_call);
    if (next == queue->second.calls.end()) continue;
    const auto [id, call] = *next;
    if (place(*call)) {
      cursors.push_back({cursor.queue, id});
    } else {
      queue->second.held_back = true;
    }
  }
}

}  // namespace tandem
