#include "router/request/memory_budget.h"

#include <algorithm>
#include <utility>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"

namespace tandem {
namespace {

// Leases are multiples of this, so that most tokens of a reply need no lock.
constexpr size_t kLeaseUnit = 2048;
// A request that holds more than this is large. A reply under way is large only if it also holds
// more than a sixteenth of the budget.
constexpr size_t kLargeRequestBytes = size_t{1} << 20;
constexpr std::string_view kOverBudgetPayload = "tandem/over-budget";

size_t Mebibytes(size_t bytes) { return (bytes + (size_t{1} << 20) - 1) >> 20; }

absl::Status TooLarge(std::string_view what, size_t wanted, size_t limit, MemoryUse use) {
  absl::Status error = absl::InvalidArgumentError(
      absl::StrCat("the request needs ", Mebibytes(wanted), " MiB with ", what,
                   ", and one may hold ", limit >> 20, " MiB of this router's memory; ",
                   use == MemoryUse::kReply ? "stream it or ask for less" : "send less at a time",
                   " (see --memory-budget-mib)"));
  error.SetPayload(kOverBudgetPayload, absl::Cord());
  return error;
}

}  // namespace

std::shared_ptr<RequestAccount> MemoryBudget::Open(std::string tenant) {
  return std::make_shared<RequestAccount>(shared_from_this(), std::move(tenant));
}

absl::Status MemoryBudget::Take(RequestAccount& account, size_t bytes, MemoryUse use,
                                std::string_view what) {
  const MutexLock lock(mutex_);
  const size_t wanted = account.held_ + bytes;
  const bool is_new = use == MemoryUse::kNewWork;
  const bool is_large = wanted > std::max(kLargeRequestBytes, is_new ? 0 : capacity_ / 16);
  const size_t eighth = capacity_ / 8;
  const size_t ceiling = capacity_ - (is_new ? eighth : 0) - (is_large ? eighth : 0);
  // A small reply goes on even if its key is over its share, which shrinks as other keys come.
  const bool leaves_a_share = !account.tenant_.empty() && (is_new || is_large);
  // The most that this tenant may hold in all.
  const auto allowance = [&](size_t used_by_others) {
    const size_t left = ceiling - std::min(ceiling, used_by_others);
    return leaves_a_share ? left - left / 4 : left;
  };

  size_t& used_by_tenant = used_by_tenant_[account.tenant_];
  if (used_by_tenant + bytes <= allowance(used_ - used_by_tenant)) {
    used_by_tenant += bytes;
    used_ += bytes;
    account.held_ += bytes;
    return absl::OkStatus();
  }
  ++refusals_;
  if (wanted > allowance(0)) return TooLarge(what, wanted, allowance(0), use);
  return absl::ResourceExhaustedError(
      absl::StrCat("the server is overloaded: other requests leave no memory for ", what,
                   "; try again later (see --memory-budget-mib)"));
}

void MemoryBudget::GiveBack(RequestAccount& account, size_t bytes) {
  const MutexLock lock(mutex_);
  used_by_tenant_[account.tenant_] -= bytes;
  used_ -= bytes;
  account.held_ -= bytes;
}

MemoryLease& MemoryLease::operator=(MemoryLease&& other) noexcept {
  Release();
  account_ = std::move(other.account_);
  use_ = other.use_;
  bytes_ = std::exchange(other.bytes_, 0);
  return *this;
}

absl::Status MemoryLease::Resize(size_t bytes, std::string_view what) {
  bytes = (bytes + kLeaseUnit - 1) / kLeaseUnit * kLeaseUnit;
  if (account_ == nullptr || bytes == bytes_) return absl::OkStatus();
  MemoryBudget& budget = *account_->budget_;
  if (bytes < bytes_) {
    budget.GiveBack(*account_, bytes_ - bytes);
  } else if (absl::Status taken = budget.Take(*account_, bytes - bytes_, use_, what); !taken.ok()) {
    return taken;
  }
  bytes_ = bytes;
  return absl::OkStatus();
}

void MemoryLease::Release() {
  if (bytes_ > 0) account_->budget_->GiveBack(*account_, std::exchange(bytes_, 0));
}

bool IsLackOfRoom(const absl::Status& error) {
  return absl::IsResourceExhausted(error) || error.GetPayload(kOverBudgetPayload).has_value();
}

}  // namespace tandem
