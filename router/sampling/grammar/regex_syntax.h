#pragma once

// Regular expressions as trees, in the syntax that ECMAScript and Python share.

#include <cstdint>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

namespace tandem {

// An inclusive range of lengths or of repetitions.
struct Count {
  static constexpr int64_t kUnbounded = 1'000'000'000;

  bool operator==(const Count&) const = default;

  int64_t min = 0;
  int64_t max = kUnbounded;
};

using CharSet = std::vector<std::pair<int, int>>;  // Inclusive ranges of code points, in any order.

// Every code point but the surrogates.
CharSet AnyCharacter();

// The result is sorted, and its ranges do not touch.
CharSet Subtract(const CharSet& set, const CharSet& removed);

bool Contains(const CharSet& set, int code_point);

// One character or a group, with its quantifier.
struct RegexTerm {
  bool is_group() const { return !choices.empty(); }

  CharSet characters;                           // Empty only in a group.
  std::vector<std::vector<RegexTerm>> choices;  // A group's alternatives.
  Count repeats = {1, 1};
};

// One of the outermost alternatives.
struct RegexBranch {
  std::vector<RegexTerm> terms;
  bool at_start = false;  // It begins with ^.
  bool at_end = false;    // It ends with $.
};

enum class RegexReading {
  kExact,  // What a tree cannot say is an error.
  // For a pattern that is checked afterwards. Lookarounds and word boundaries are left out, and an
  // anchor inside a group or a sequence holds for its whole branch.
  kApproximate,
};

// Where ECMAScript and Python differ, as on \w and \W beyond ASCII, the tree matches only what both
// do. Errors give the place.
absl::StatusOr<std::vector<RegexBranch>> ParseRegex(std::string_view regex,
                                                    RegexReading reading = RegexReading::kExact);

// The lengths in characters of the texts that match: one repeat of `term`, or all of `terms`.
Count LengthOfOne(const RegexTerm& term);
Count Length(std::span<const RegexTerm> terms);

}  // namespace tandem
