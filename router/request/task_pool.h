#pragma once

#include <condition_variable>
#include <deque>
#include <list>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <unordered_map>
#include <utility>
#include <vector>

#include "absl/functional/any_invocable.h"

namespace tandem {

// A fixed set of threads for work too slow for the network's. A free thread goes to the tenant that
// has the fewest at work, and that tenant's requests take turns. Thread-safe.
class TaskPool {
 public:
  using Task = absl::AnyInvocable<void()>;

  // `niceness` is added to the threads' own, so that they yield a busy core to others.
  explicit TaskPool(int threads, int niceness = 0);
  ~TaskPool() { Stop(); }

  void Post(Task task) { Post("", std::move(task)); }
  // Tasks of one tenant and `request`, which is only compared, start in order.
  void Post(std::string_view tenant, Task task, const void* request = nullptr);

  // Waits for the tasks that are running. No other ever runs.
  void Stop();

 private:
  struct Tenant {
    std::string name;
    int running = 0;
    std::unordered_map<const void*, std::list<Task>> tasks;  // By request. No list is empty.
    std::deque<const void*> turns;                           // The keys of `tasks`.
  };
  using Tenants = std::list<Tenant>;

  void Work();
  // These need the mutex. The first gives the end of tenants_ if no task waits.
  Tenants::iterator NextTenant();
  static Task TakeTask(Tenant& tenant);

  std::mutex mutex_;
  std::condition_variable changed_;
  Tenants tenants_;  // Those with a task that waits or runs, least recently served first.
  bool stopped_ = false;
  std::vector<std::jthread> threads_;
};

}  // namespace tandem
