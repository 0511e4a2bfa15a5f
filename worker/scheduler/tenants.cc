#include "worker/scheduler/tenants.h"

#include <algorithm>
#include <ranges>
#include <tuple>
#include <utility>

namespace tandem {
namespace {

constexpr std::chrono::minutes kSharedFor(1);

Holding HoldingOf(const Slot& slot) { return {std::ssize(slot.sequence->tokens()), 1}; }

bool Needier(const Tenant& a, const Tenant& b) {
  if (a.holding.tokens != b.holding.tokens) return a.holding.tokens < b.holding.tokens;
  return Older()(*a.waiting.begin(), *b.waiting.begin());
}

}  // namespace

bool Older::operator()(const Slot* a, const Slot* b) const {
  const auto rank = [](const Slot* slot) {
    return std::tuple(!slot->sequence->opened_alone(), slot->sequence->arrival(), slot->session,
                      slot->id);
  };
  return rank(a) < rank(b);
}

bool Shorter::operator()(const Slot* a, const Slot* b) const {
  const size_t first = a->sequence->tokens().size();
  const size_t second = b->sequence->tokens().size();
  return first != second ? first < second : Older()(a, b);
}

void Tenants::Join(Slot& slot) {
  const std::string& name = slot.sequence->tenant();
  slot.tenant = &tenants_[name];
  ++slot.tenant->slots;
  if (last_name_ && *last_name_ != name) shared_until_ = Sequence::Clock::now() + kSharedFor;
  last_name_ = name;
}

void Tenants::Leave(Slot& slot) {
  Tenant* tenant = std::exchange(slot.tenant, nullptr);
  if (tenant == nullptr || --tenant->slots > 0) return;
  if (neediest_ == tenant) neediest_ = nullptr;
  tenants_.erase(slot.sequence->tenant());
}

bool Tenants::shared() const { return size() > 1 || Sequence::Clock::now() < shared_until_; }

void Tenants::CountHoldings(std::span<Slot* const> running) {
  for (auto& [name, tenant] : tenants_) tenant.holding = {};
  for (const Slot* slot : running) {
    if (!slot->ended) Hold(*slot);
  }
  neediest_ = nullptr;
  for (auto& [name, tenant] : tenants_) {
    if (tenant.waiting.empty()) tenant.short_of_memory = false;
    if (!tenant.short_of_memory) continue;
    if (neediest_ == nullptr || Needier(tenant, *neediest_)) neediest_ = &tenant;
  }
}

void Tenants::Hold(const Slot& slot) {
  slot.tenant->holding.tokens += HoldingOf(slot).tokens;
  ++slot.tenant->holding.sequences;
}

void Tenants::Release(const Slot& slot) {
  slot.tenant->holding.tokens -= HoldingOf(slot).tokens;
  --slot.tenant->holding.sequences;
}

std::vector<Slot*> Tenants::SortOut(std::span<Slot* const> running) {
  for (auto& [name, tenant] : tenants_) {
    tenant.prompts.clear();
    tenant.decoders_left = 0;
  }
  std::vector<Slot*> decoders;
  for (Slot* slot : running) {
    if (slot->rows_wanted() == 1) decoders.push_back(slot);
    if (slot->rows_wanted() > 1) slot->tenant->prompts.push_back(slot);
  }
  if (!shared()) {
    for (const Slot* slot : decoders) ++slot->tenant->decoders_left;
    return decoders;
  }
  // Each key's first, then each key's second, and so on. Within a key, the one that has waited
  // longest for a row is first.
  std::ranges::stable_sort(decoders, {}, &Slot::planned_in);
  std::vector<std::pair<int, Slot*>> ranked;
  ranked.reserve(decoders.size());
  for (Slot* slot : decoders) ranked.emplace_back(slot->tenant->decoders_left++, slot);
  std::ranges::stable_sort(ranked, {}, &std::pair<int, Slot*>::first);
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

Slot* Tenants::YoungestOfLargest(std::span<Slot* const> running, int64_t Holding::* measure) {
  Slot* chosen = nullptr;
  for (Slot* slot : running | std::views::reverse) {
    if (slot->ended) continue;
    if (chosen == nullptr || slot->tenant->holding.*measure > chosen->tenant->holding.*measure) {
      chosen = slot;
    }
  }
  return chosen;
}

Slot* Tenants::VictimFor(const Slot& waiter, std::span<Slot* const> running,
                         int64_t Holding::* measure) {
  Slot* victim = YoungestOfLargest(running, measure);
  if (victim == nullptr) return nullptr;
  const int64_t theirs = victim->tenant->holding.*measure - HoldingOf(*victim).*measure;
  const int64_t own = waiter.tenant->holding.*measure + HoldingOf(waiter).*measure;
  return theirs >= own ? victim : nullptr;
}

}  // namespace tandem
