#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "proto/runtime/mutex.h"

namespace tandem {

class RequestAccount;

// Work that has not begun is refused before a reply that is under way.
enum class MemoryUse { kNewWork, kReply };

// The bytes that all requests of a router may hold together. Thread-safe.
//
// Nobody can take all of it. New work leaves an eighth for the replies under way, a large request
// leaves an eighth for small ones, and an API key leaves a quarter of what the other keys have
// left.
class MemoryBudget : public std::enable_shared_from_this<MemoryBudget> {
 public:
  // It must be owned by a shared_ptr.
  explicit MemoryBudget(size_t capacity) : capacity_(capacity) {}

  // For one request. The tenant is empty if the router has no API keys.
  std::shared_ptr<RequestAccount> Open(std::string tenant);

  size_t capacity() const { return capacity_; }
  size_t used() const { return used_; }
  uint64_t refusals() const { return refusals_; }

 private:
  friend class MemoryLease;

  absl::Status Take(RequestAccount& account, size_t bytes, MemoryUse use, std::string_view what);
  void GiveBack(RequestAccount& account, size_t bytes);

  const size_t capacity_;
  Mutex
      mutex_;  // The atomic counts, an account's too, change only under it but are read without it.
  std::atomic<size_t> used_ = 0;
  std::atomic<uint64_t> refusals_ = 0;
  std::map<std::string, size_t> used_by_tenant_ ABSL_GUARDED_BY(mutex_);
};

// What one request holds of the budget, through any number of leases. Thread-safe.
class RequestAccount {
 public:
  RequestAccount(std::shared_ptr<MemoryBudget> budget, std::string tenant)
      : budget_(std::move(budget)), tenant_(std::move(tenant)) {}

  size_t held() const { return held_; }

 private:
  friend class MemoryBudget;
  friend class MemoryLease;

  const std::shared_ptr<MemoryBudget> budget_;
  const std::string tenant_;
  std::atomic<size_t> held_ = 0;
};

// Bytes of an account, until it is destroyed. One thread at a time.
class MemoryLease {
 public:
  MemoryLease() = default;
  // With a null account every size is granted.
  explicit MemoryLease(std::shared_ptr<RequestAccount> account, MemoryUse use = MemoryUse::kNewWork)
      : account_(std::move(account)), use_(use) {}
  MemoryLease(MemoryLease&& other) noexcept { *this = std::move(other); }
  MemoryLease& operator=(MemoryLease&& other) noexcept;
  ~MemoryLease() { Release(); }

  // Never waits, and changes nothing if it fails: with ResourceExhausted if other requests are in
  // the way, and with InvalidArgument if this one would not fit even alone. `what` names the
  // purpose in that message, as in "the body".
  absl::Status Resize(size_t bytes, std::string_view what);
  void Release();

  size_t bytes() const { return bytes_; }

 private:
  std::shared_ptr<RequestAccount> account_;
  MemoryUse use_ = MemoryUse::kNewWork;
  size_t bytes_ = 0;
};

// Whether an error may not recur once other work, the same request's included, has ended.
bool IsLackOfRoom(const absl::Status& error);

}  // namespace tandem
