#include "worker/scheduler/tenants.h"

#include <algorithm>
#include <ranges>
#include <tuple>
#include <utility>

namespace tandem {
namespace {

constexpr std::chrono::minutes kSharedFor(1);

Holding HoldingOf(const Task& task) { return {std::ssize(task.sequence->tokens()), 1}; }

bool Needier(const Tenant& a, const Tenant& b) {
  if (a.holding.tokens != b.holding.tokens) return a.holding.tokens < b.holding.tokens;
  return Older()(*a.waiting.begin(), *b.waiting.begin());
}

}  // namespace

bool Older::operator()(const Task* a, const Task* b) const {
  const auto rank = [](const Task* task) {
    return std::tuple(!task->sequence->opened_alone(), task->sequence->arrival(), task->session,
                      task->id);
  };
  return rank(a) < rank(b);
}

bool Shorter::operator()(const Task* a, const Task* b) const {
  const size_t first = a->sequence->tokens().size();
  const size_t second = b->sequence->tokens().size();
  return first != second ? first < second : Older()(a, b);
}

void Tenants::Join(Task& task, TimePoint now) {
  const std::string& name = task.sequence->tenant();
  task.tenant = &tenants_[name];
  ++task.tenant->tasks;
  if (last_name_ && *last_name_ != name) shared_until_ = now + kSharedFor;
  last_name_ = name;
}

void Tenants::Leave(Task& task) {
  Tenant* tenant = std::exchange(task.tenant, nullptr);
  if (tenant == nullptr || --tenant->tasks > 0) return;
  if (neediest_ == tenant) neediest_ = nullptr;
  tenants_.erase(task.sequence->tenant());
}

bool Tenants::shared(TimePoint now) const { return size() > 1 || now < shared_until_; }

void Tenants::CountHoldings(std::span<Task* const> running) {
  for (auto& [name, tenant] : tenants_) tenant.holding = {};
  for (const Task* task : running) {
    if (!task->ended) Hold(*task);
  }
  neediest_ = nullptr;
  for (auto& [name, tenant] : tenants_) {
    if (tenant.waiting.empty()) tenant.short_of_memory = false;
    if (!tenant.short_of_memory) continue;
    if (neediest_ == nullptr || Needier(tenant, *neediest_)) neediest_ = &tenant;
  }
}

void Tenants::Hold(const Task& task) {
  task.tenant->holding.tokens += HoldingOf(task).tokens;
  ++task.tenant->holding.sequences;
}

void Tenants::Release(const Task& task) {
  task.tenant->holding.tokens -= HoldingOf(task).tokens;
  --task.tenant->holding.sequences;
}

std::vector<Task*> Tenants::OrderDecoders(std::span<Task* const> running, TimePoint now) {
  for (auto& [name, tenant] : tenants_) {
    tenant.prompts.clear();
    tenant.decoders_left = 0;
  }
  std::vector<Task*> decoders;
  for (Task* task : running) {
    if (task->rows_wanted() == 1) decoders.push_back(task);
    if (task->rows_wanted() > 1) task->tenant->prompts.push_back(task);
  }
  if (!shared(now)) {
    for (const Task* task : decoders) ++task->tenant->decoders_left;
    return decoders;
  }
  // Each key's first, then each key's second, and so on. Within a key, the one that has waited
  // longest for a row is first.
  std::ranges::stable_sort(decoders, {}, &Task::planned_in);
  std::vector<std::pair<int, Task*>> ranked;
  ranked.reserve(decoders.size());
  for (Task* task : decoders) ranked.emplace_back(task->tenant->decoders_left++, task);
  std::ranges::stable_sort(ranked, {}, &std::pair<int, Task*>::first);
  std::ranges::copy(ranked | std::views::values, decoders.begin());
  return decoders;
}

std::vector<Tenant*> Tenants::WithPrompts() {
  std::vector<Tenant*> found;
  for (auto& [name, tenant] : tenants_) {
    if (!tenant.prompts.empty() || !tenant.waiting.empty()) found.push_back(&tenant);
  }
  std::ranges::stable_sort(found, {}, &Tenant::last_turn);
  return found;
}

bool Tenants::MustYieldMemory(const Tenant& tenant) const {
  return neediest_ != nullptr && neediest_ != &tenant && neediest_->short_of_memory &&
         neediest_->holding.tokens <= tenant.holding.tokens;
}

Task* Tenants::YoungestOfLargest(std::span<Task* const> running, int64_t Holding::* measure) {
  Task* chosen = nullptr;
  for (Task* task : running | std::views::reverse) {
    if (task->ended) continue;
    if (chosen == nullptr || task->tenant->holding.*measure > chosen->tenant->holding.*measure) {
      chosen = task;
    }
  }
  return chosen;
}

Task* Tenants::VictimFor(const Task& waiter, std::span<Task* const> running,
                         int64_t Holding::* measure) {
  Task* victim = YoungestOfLargest(running, measure);
  if (victim == nullptr) return nullptr;
  const int64_t theirs = victim->tenant->holding.*measure - HoldingOf(*victim).*measure;
  const int64_t own = waiter.tenant->holding.*measure + HoldingOf(waiter).*measure;
  return theirs >= own ? victim : nullptr;
}

}  // namespace tandem
