#pragma once

#include <cstdint>
#include <functional>
#include <string_view>
#include <utility>

#include "absl/functional/any_invocable.h"
#include "router/request/fair_pool.h"

namespace tandem {

// A FairPool of functions, for work that is too slow for the network's threads. Thread-safe.
class TaskPool {
 public:
  using Task = absl::AnyInvocable<void()>;

  explicit TaskPool(int threads, int niceness = 0)
      : pool_(threads, [](Task task) { task(); }, niceness) {}

  void Post(Task task) { Post("", std::move(task)); }
  // `request` is any address that tells the tenant's requests apart.
  void Post(std::string_view tenant, Task task, const void* request = nullptr) {
    pool_.Post(std::hash<std::string_view>()(tenant), reinterpret_cast<uintptr_t>(request),
               std::move(task));
  }

  // Waits for the tasks that are running. Those that have not started never will.
  void Stop() { pool_.Stop(); }

 private:
  FairPool<Task> pool_;
};

}  // namespace tandem
