#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"

namespace tandem {

// A first-in, first-out queue with the interface of RoundRobin.
template <class Item>
class Fifo {
 public:
  bool empty() const { return items_.empty(); }
  void Push(Item item) { items_.push_back(std::move(item)); }
  Item Pop() {
    Item item = std::move(items_.front());
    items_.pop_front();
    return item;
  }

 private:
  std::deque<Item> items_;
};

// Keeps a `Queue` for each key, and takes one item from each in turn.
template <class Queue>
class RoundRobin {
 public:
  bool empty() const { return order_.empty(); }

  template <class... Rest>
  void Push(uint64_t key, Rest... rest) {
    const auto [entry, is_new] = queues_.try_emplace(key);
    if (is_new) order_.Push(key);
    entry->second.Push(std::move(rest)...);
  }

  auto Pop() {
    const auto entry = queues_.find(order_.Pop());
    auto item = entry->second.Pop();
    if (entry->second.empty()) {
      queues_.erase(entry);
    } else {
      order_.Push(entry->first);
    }
    return item;
  }

 private:
  absl::flat_hash_map<uint64_t, Queue> queues_;  // None is empty.
  Fifo<uint64_t> order_;
};

// Threads that run one function on the items that are posted. API keys take turns, and so do the
// requests of one key, however many items each has. It is on the path of every token, so unlike a
// TaskPool it takes the same time for any number of keys. Thread-safe.
template <class Item>
class TurnPool {
 public:
  TurnPool(int threads, std::function<void(Item)> run) : run_(std::move(run)) {
    for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { Work(); });
  }
  ~TurnPool() { Stop(); }

  void Post(uint64_t key, uint64_t request, Item item) {
    {
      const std::lock_guard lock(mutex_);
      items_.Push(key, request, std::move(item));
    }
    changed_.notify_one();
  }

  // Waits for the items that are being run. No other ever is.
  void Stop() {
    {
      const std::lock_guard lock(mutex_);
      stopped_ = true;
    }
    changed_.notify_all();
    threads_.clear();
  }

 private:
  void Work() {
    while (true) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return stopped_ || !items_.empty(); });
      if (stopped_) return;
      Item item = items_.Pop();
      lock.unlock();
      run_(std::move(item));
    }
  }

  const std::function<void(Item)> run_;
  std::mutex mutex_;
  std::condition_variable changed_;
  RoundRobin<RoundRobin<Fifo<Item>>> items_;
  bool stopped_ = false;
  std::vector<std::jthread> threads_;
};

}  // namespace tandem
