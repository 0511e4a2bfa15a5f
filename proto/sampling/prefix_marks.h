#pragma once

// Hashes by which a worker tells routers what it has cached. They only steer requests: the cache
// itself compares tokens.

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "proto/sampling/token.h"

namespace tandem {

// Names the sequences that may share cached prefixes. Each part is a digest, or empty.
inline std::string CacheScope(const std::string& tenant, const std::string& adapter,
                              const std::string& salt) {
  return adapter.empty() && salt.empty() ? tenant : tenant + "/" + adapter + "/" + salt;
}

// Follows a prefix. It gives a mark every 16 tokens at first, and later 16 for each doubling.
class PrefixMarker {
 public:
  PrefixMarker() = default;
  explicit PrefixMarker(std::string_view scope) {
    for (const char byte : scope) Mix(static_cast<uint8_t>(byte));
  }

  // Returns the marks that end among these tokens.
  std::vector<uint64_t> Extend(std::span<const TokenId> tokens) {
    std::vector<uint64_t> marks;
    for (const TokenId token : tokens) {
      Mix(token);
      ++length_;
      const uint32_t step = std::max(16U, std::bit_floor(length_) / 16);
      if ((length_ & (step - 1)) == 0) marks.push_back(hash_);
    }
    return marks;
  }

 private:
  void Mix(uint64_t value) {
    hash_ = (hash_ + value + 1) * 0x9e3779b97f4a7c15;
    hash_ ^= hash_ >> 29;
  }

  uint64_t hash_ = 0;
  uint32_t length_ = 0;
};

}  // namespace tandem
