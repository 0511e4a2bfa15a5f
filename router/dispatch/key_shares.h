#pragma once

#include <algorithm>
#include <cstdint>

#include "absl/container/flat_hash_map.h"

namespace tandem {

// Counts what each API key holds of something that has a limit, such as places in a queue. Once the
// limit is reached, only keys within their share may take more, so one key cannot shut out the
// others. One thread at a time.
class KeyShares {
 public:
  void Add(uint64_t key) { ++counts_[key]; }
  void Remove(uint64_t key) {
    if (--counts_.at(key) == 0) counts_.erase(key);
  }

  // A share is the limit divided by the keys that hold anything. A lone key's share is half, since
  // other routers may have other keys.
  bool WithinShare(uint64_t key, int limit) const {
    const int share = std::max(1, limit / std::max(2, static_cast<int>(counts_.size())));
    const auto found = counts_.find(key);
    return found == counts_.end() || found->second <= share;
  }

 private:
  absl::flat_hash_map<uint64_t, int> counts_;
};

}  // namespace tandem
