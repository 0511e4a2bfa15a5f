#pragma once

#include <algorithm>
#include <cstddef>
#include <string_view>

namespace tandem {

// Whether at most `edits` insertions, deletions, replacements and swaps turn `a` into `b`. The time
// grows as 4 to the power of `edits`.
inline bool IsWithinEdits(std::string_view a, std::string_view b, size_t edits) {
  if (std::max(a.size(), b.size()) - std::min(a.size(), b.size()) > edits) return false;
  const size_t same = std::ranges::mismatch(a, b).in1 - a.begin();
  a.remove_prefix(same);
  b.remove_prefix(same);
  if (a.empty() || b.empty()) return true;
  if (edits == 0) return false;
  const bool swapped = a.size() > 1 && b.size() > 1 && a[0] == b[1] && a[1] == b[0];
  return IsWithinEdits(a.substr(1), b, edits - 1) || IsWithinEdits(a, b.substr(1), edits - 1) ||
         IsWithinEdits(a.substr(1), b.substr(1), edits - 1) ||
         (swapped && IsWithinEdits(a.substr(2), b.substr(2), edits - 1));
}

}  // namespace tandem
