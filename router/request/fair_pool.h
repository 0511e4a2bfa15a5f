#pragma once

#include <sys/resource.h>

#include <algorithm>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "proto/runtime/mutex.h"

namespace tandem {

// A queue that is fair among API keys, and among the requests of one key, however many items each
// has. The next item comes from the key with the fewest items running; keys that tie take turns.
// No method takes longer for more keys. One thread at a time.
template <class Item>
class FairQueue {
 public:
  struct Entry {
    uint64_t key;
    Item item;
  };

  bool empty() const { return key_order_.empty(); }

  void Push(uint64_t key, uint64_t request, Item item) {
    Requests& requests = requests_by_key_[key];
    if (requests.order.empty()) key_order_.push_back(key);
    std::deque<Item>& items = requests.items[request];
    if (items.empty()) requests.order.push_back(request);
    items.push_back(std::move(item));
  }

  // The item counts as running until Finish is called with its key.
  Entry Pop() {
    const uint64_t key = PopKey();
    const auto found = requests_by_key_.find(key);
    Item item = PopItem(found->second);
    if (found->second.order.empty()) {
      requests_by_key_.erase(found);
    } else {
      key_order_.push_back(key);
    }
    running_keys_.push_back(key);
    return {key, std::move(item)};
  }

  void Finish(uint64_t key) { running_keys_.erase(std::ranges::find(running_keys_, key)); }

 private:
  struct Requests {
    absl::flat_hash_map<uint64_t, std::deque<Item>> items;  // By request. No queue is empty.
    std::deque<uint64_t> order;  // The requests, next to be served first.
  };

  // The search ends at the first key with nothing running, so it passes only keys that have a
  // thread.
  uint64_t PopKey() {
    auto best = key_order_.begin();
    auto fewest = std::ranges::count(running_keys_, *best);
    for (auto other = best + 1; fewest > 0 && other != key_order_.end(); ++other) {
      const auto running = std::ranges::count(running_keys_, *other);
      if (running >= fewest) continue;
      best = other;
      fewest = running;
    }
    const uint64_t key = *best;
    key_order_.erase(best);
    return key;
  }

  static Item PopItem(Requests& requests) {
    const uint64_t request = requests.order.front();
    requests.order.pop_front();
    const auto found = requests.items.find(request);
    Item item = std::move(found->second.front());
    found->second.pop_front();
    if (found->second.empty()) {
      requests.items.erase(found);
    } else {
      requests.order.push_back(request);
    }
    return item;
  }

  absl::flat_hash_map<uint64_t, Requests> requests_by_key_;  // Only keys with an item that waits.
  std::deque<uint64_t> key_order_;                           // Those keys, next to be served first.
  std::vector<uint64_t> running_keys_;                       // One entry for each running item.
};

// A fixed set of threads that run one function on the items that are posted, in the order of a
// FairQueue. In a first-in, first-out pool such as Asio's, one client's thousand items would all go
// before another client's one. Thread-safe.
template <class Item>
class FairPool {
 public:
  // `niceness` is added to the threads' own, so that they yield a busy core to other threads.
  FairPool(int threads, std::function<void(Item)> run, int niceness = 0) : run_(std::move(run)) {
    for (int i = 0; i < threads; ++i) threads_.emplace_back([this, niceness] { Work(niceness); });
  }
  ~FairPool() { Stop(); }

  // Items of one key and request start in the order in which they were posted.
  void Post(uint64_t key, uint64_t request, Item item) {
    {
      const MutexLock lock(mutex_);
      queue_.Push(key, request, std::move(item));
    }
    changed_.notify_one();
  }

  // Waits for the items that are running. Those that have not started never will.
  void Stop() {
    {
      const MutexLock lock(mutex_);
      stopped_ = true;
    }
    changed_.notify_all();
    threads_.clear();
  }

 private:
  using Entry = FairQueue<Item>::Entry;

  void Work(int niceness) {
    // On Linux this concerns the calling thread alone.
    if (niceness != 0) setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + niceness);
    std::optional<uint64_t> finished_key;
    while (std::optional<Entry> entry = AwaitNext(finished_key)) {
      finished_key = entry->key;
      run_(std::move(entry->item));
    }
  }

  // Returns nothing once the pool is stopped.
  std::optional<Entry> AwaitNext(std::optional<uint64_t> finished_key) {
    const MutexLock lock(mutex_);
    if (finished_key) queue_.Finish(*finished_key);
    while (!stopped_ && queue_.empty()) mutex_.Wait(changed_);
    if (stopped_) return std::nullopt;
    return queue_.Pop();
  }

  const std::function<void(Item)> run_;
  Mutex mutex_;
  std::condition_variable changed_;
  FairQueue<Item> queue_ ABSL_GUARDED_BY(mutex_);
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> threads_;
};

}  // namespace tandem
