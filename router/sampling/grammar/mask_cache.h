#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "proto/runtime/mutex.h"

namespace xgrammar {
class Grammar;
class GrammarMatcher;
}  // namespace xgrammar

namespace tandem {

// XGrammar matches every token that may cross the end of a rule anew for each mask, which in a
// grammar of short rules takes longer than a decode step. But a parser returns to the same few
// configurations, so masks are kept by configuration, for all requests. Thread-safe.
class MaskCache {
 public:
  using Mask = std::vector<uint32_t>;

  explicit MaskCache(size_t max_bytes) : max_bytes_(max_bytes) {}

  // An id for the grammar, or nothing if its masks depend on more than the configuration.
  std::optional<int64_t> Register(const xgrammar::Grammar& grammar);

  // What `compute` gives for this matcher, from the cache if it can. A mask that exceeded its
  // StepLimit is not kept.
  Mask Get(int64_t grammar, const xgrammar::GrammarMatcher& matcher,
           absl::FunctionRef<Mask()> compute);

 private:
  using Key = std::vector<int64_t>;

  struct Entry {
    Mask mask;
    size_t bytes;
    std::list<const Key*>::iterator place;  // In recent_.
  };

  const size_t max_bytes_;
  std::atomic<int64_t> grammars_ = 0;
  Mutex mutex_;
  std::map<Key, Entry> entries_ ABSL_GUARDED_BY(mutex_);
  std::list<const Key*> recent_ ABSL_GUARDED_BY(mutex_);  // Least recently used first.
  size_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace tandem
