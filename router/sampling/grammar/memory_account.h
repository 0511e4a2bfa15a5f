#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <utility>

namespace tandem {

// The bytes that compiled grammars and their matchers hold, against a limit. Thread-safe.
class MemoryAccount {
 public:
  explicit MemoryAccount(size_t limit) : limit_(limit) {}

  bool overdrawn() const { return used_ > limit_; }

 private:
  friend class MemoryCharge;

  const size_t limit_;
  std::atomic<size_t> used_ = 0;
};

// Counts bytes in an account for as long as it lives. A copy counts them again.
class MemoryCharge {
 public:
  MemoryCharge(std::shared_ptr<MemoryAccount> account, size_t bytes)
      : account_(std::move(account)) {
    Set(bytes);
  }
  MemoryCharge(const MemoryCharge& other) : MemoryCharge(other.account_, other.bytes_) {}
  MemoryCharge& operator=(const MemoryCharge&) = delete;
  ~MemoryCharge() { Set(0); }

  void Set(size_t bytes) {
    account_->used_ += bytes - bytes_;  // For a smaller size this wraps round, and so subtracts.
    bytes_ = bytes;
  }

 private:
  std::shared_ptr<MemoryAccount> account_;
  size_t bytes_ = 0;
};

}  // namespace tandem
