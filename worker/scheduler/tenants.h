#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "worker/scheduler/task.h"

namespace tandem {

// Suspects come first, and then the requests that arrived first.
struct Older {
  bool operator()(const Task* a, const Task* b) const;
};

struct Shorter {
  bool operator()(const Task* a, const Task* b) const;
};

// What running sequences take of the two things that can run out.
struct Holding {
  int64_t tokens = 0;
  int64_t sequences = 0;
};

// The work of one API key.
struct Tenant {
  int tasks = 0;
  std::set<Task*, Older> waiting;
  std::set<Task*, Shorter> waiting_by_length;
  bool short_of_memory = false;  // For the oldest that waits.
  uint64_t last_turn = 0;        // The last step in which its prompts went first.
  Holding holding;

  // These hold for the pass that is being planned.
  std::vector<Task*> prompts;  // Those that run and want several rows, oldest first.
  int decoders_left = 0;       // Those that want one row and do not have it yet.
};

// Shares a worker among API keys: they take turns at a pass's rows, and memory goes from the key
// that holds most to those that hold less. With one key, all is in order of age.
class Tenants {
 public:
  // Sets the task's tenant, which lives until all of its tasks have left.
  void Join(Task& task, TimePoint now);
  void Leave(Task& task);

  size_t size() const { return tenants_.size(); }
  // Whether several keys have work, or had a moment ago and so may have again.
  bool shared(TimePoint now) const;

  // Starts a step. Adds up the holdings, which Hold and Release then keep current.
  void CountHoldings(std::span<Task* const> running);
  static void Hold(const Task& task);
  static void Release(const Task& task);

  // Sets each tenant's `prompts` and `decoders_left`, and returns the decoders in the order in
  // which they get rows.
  std::vector<Task*> OrderDecoders(std::span<Task* const> running, TimePoint now);
  // Those with prompts, running or waiting. The one that has not gone first for longest leads.
  std::vector<Tenant*> WithPrompts();
  // Whether free memory is kept for a key that holds less.
  bool MustYieldMemory(const Tenant& tenant) const;

  // The youngest sequence of the key that holds most, or null if none runs.
  static Task* YoungestOfLargest(std::span<Task* const> running, int64_t Holding::* measure);
  // That sequence, if its key would still hold as much as that of `waiter` will once it runs.
  static Task* VictimFor(const Task& waiter, std::span<Task* const> running,
                         int64_t Holding::* measure);

 private:
  std::map<std::string, Tenant> tenants_;
  const Tenant* neediest_ =
      nullptr;  // Of those short of memory in this step, the one that holds least.
  std::optional<std::string> last_name_;
  TimePoint shared_until_;
};

}  // namespace tandem
