#include "router/request/task_pool.h"

#include <sys/resource.h>

#include <algorithm>

namespace tandem {

TaskPool::TaskPool(int threads, int niceness) {
  for (int i = 0; i < threads; ++i) {
    threads_.emplace_back([this, niceness] {
      // On Linux this concerns the calling thread alone.
      if (niceness != 0) setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + niceness);
      Work();
    });
  }
}

void TaskPool::Post(std::string_view tenant, Task task, const void* request) {
  const std::lock_guard lock(mutex_);
  auto owner = std::ranges::find(tenants_, tenant, &Tenant::name);
  if (owner == tenants_.end()) owner = tenants_.insert(owner, {.name = std::string(tenant)});
  std::list<Task>& tasks = owner->tasks[request];
  if (tasks.empty()) owner->turns.push_back(request);
  tasks.push_back(std::move(task));
  changed_.notify_one();
}

void TaskPool::Stop() {
  {
    const std::lock_guard lock(mutex_);
    stopped_ = true;
  }
  changed_.notify_all();
  threads_.clear();
}

TaskPool::Tenants::iterator TaskPool::NextTenant() {
  auto best = tenants_.end();
  for (auto tenant = tenants_.begin(); tenant != tenants_.end(); ++tenant) {
    if (tenant->turns.empty()) continue;
    if (best == tenants_.end() || tenant->running < best->running) best = tenant;
  }
  return best;
}

TaskPool::Task TaskPool::TakeTask(Tenant& tenant) {
  const void* request = tenant.turns.front();
  tenant.turns.pop_front();
  std::list<Task>& tasks = tenant.tasks.at(request);
  Task task = std::move(tasks.front());
  tasks.pop_front();
  if (tasks.empty()) {
    tenant.tasks.erase(request);
  } else {
    tenant.turns.push_back(request);
  }
  return task;
}

void TaskPool::Work() {
  std::unique_lock lock(mutex_);
  while (!stopped_) {
    const auto tenant = NextTenant();
    if (tenant == tenants_.end()) {
      changed_.wait(lock);
      continue;
    }
    Task task = TakeTask(*tenant);
    ++tenant->running;
    lock.unlock();
    task();
    task = nullptr;  // What it holds may be slow to free.
    lock.lock();
    --tenant->running;
    if (tenant->running == 0 && tenant->turns.empty()) {
      tenants_.erase(tenant);
    } else {
      tenants_.splice(tenants_.end(), tenants_, tenant);
    }
  }
}

}  // namespace tandem
