#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"

// The limits on an untrusted template, and the errors that it raises when it passes them.
namespace tandem::jinja {

inline constexpr size_t kMaxSourceBytes = size_t{1} << 20;
inline constexpr int kMaxSyntaxDepth = 200;
inline constexpr int64_t kMaxSteps = 50'000'000;  // A step is about one syntax node's work.
inline constexpr int kMaxRecursion = 1500;        // Syntax nodes in progress, across macro calls.
inline constexpr int kMaxValueDepth = 200;
inline constexpr size_t kMaxTextBytes = size_t{64} << 20;
inline constexpr size_t kMaxMemoryBytes = size_t{512} << 20;

// Thrown inside the interpreter; ChatTemplate turns it into a status.
struct Error {
  std::string message;
  int line = 0;
  bool raised = false;  // Whether the template's own raise_exception threw it.
};

// What the render on this thread has used. No value outlives its render or leaves its thread.
struct Usage {
  int64_t steps = 0;
  size_t bytes = 0;
  int recursion = 0;
  int line = 0;
};
inline constinit thread_local Usage usage;

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void FailAt(int line, const Parts&... parts) {
  throw Error{absl::StrCat(parts...), line};
}

template <typename... Parts>
[[noreturn]] void Fail(const Parts&... parts) {
  FailAt(usage.line, parts...);
}

inline void Spend(size_t steps) {
  usage.steps += static_cast<int64_t>(steps);
  if (usage.steps > kMaxSteps) Fail("rendering takes more than ", kMaxSteps, " steps");
}

// Pays for a loop over `bytes` bytes of text.
inline void SpendOnScan(size_t bytes) { Spend(1 + bytes / 8); }

// Counts one step, and one level of recursion for as long as it lives.
class RecursionGuard {
 public:
  RecursionGuard() {
    Spend(1);
    if (++usage.recursion > kMaxRecursion) {
      Fail("rendering recurses deeper than ", kMaxRecursion, " levels");
    }
  }
  ~RecursionGuard() { --usage.recursion; }
  RecursionGuard(const RecursionGuard&) = delete;
  RecursionGuard& operator=(const RecursionGuard&) = delete;
};

// An allocator that bounds live memory, and charges steps for filling it.
template <typename T>
struct BudgetAllocator {
  using value_type = T;

  BudgetAllocator() = default;
  // Implicit, since containers convert it for their own nodes.
  template <typename U>
  BudgetAllocator(const BudgetAllocator<U>&) {}  // NOLINT(google-explicit-constructor)

  T* allocate(size_t count) {
    if (count > (kMaxMemoryBytes - usage.bytes) / sizeof(T)) {
      Fail("rendering needs more than ", kMaxMemoryBytes >> 20, " MiB of memory");
    }
    Spend(1 + count * sizeof(T) / 128);
    usage.bytes += count * sizeof(T);
    return std::allocator<T>().allocate(count);
  }
  void deallocate(T* memory, size_t count) {
    usage.bytes -= count * sizeof(T);
    std::allocator<T>().deallocate(memory, count);
  }
  bool operator==(const BudgetAllocator&) const = default;
};

template <typename T>
using Vector = std::vector<T, BudgetAllocator<T>>;

template <typename T, typename... Parts>
std::shared_ptr<T> MakeShared(Parts&&... parts) {
  return std::allocate_shared<T>(BudgetAllocator<T>(), std::forward<Parts>(parts)...);
}

}  // namespace tandem::jinja
