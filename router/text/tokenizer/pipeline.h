#pragma once

#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "router/text/marked_text.h"
#include "router/text/tokenizer/pattern.h"
#include "router/text/tokenizer/unicode.h"

// The steps that turn text into the words that BPE sees. All text here is valid UTF-8.

namespace tandem {

struct PrependStep {
  std::string prefix;
};

struct ReplaceStep {
  Pattern pattern;
  std::string content;
};

using NormalizerStep = std::variant<NormalForm, PrependStep, ReplaceStep>;

// Rewrites `text`. Each literal span moves to cover all that was made from its bytes.
absl::Status Normalize(std::span<const NormalizerStep> steps, MarkedText& text);

struct SplitStep {
  // What becomes of the matches.
  enum Behavior { kRemoved, kIsolated, kMergedWithPrevious, kMergedWithNext, kContiguous };

  Pattern pattern;
  Behavior behavior = kIsolated;
  bool invert = false;
};

// Writes `marker` for each space, and before a word that does not begin with one.
struct MarkSpacesStep {
  enum Prepend { kAlways, kFirst, kNever };

  std::string marker;
  Prepend prepend = kAlways;
};

using PreTokenizerStep = std::variant<SplitStep, MarkSpacesStep>;

// Visits the words of `text`, none empty. `starts_input` says that nothing comes before `text`.
// Stops at the first error of `visit`.
absl::Status PreTokenize(std::span<const PreTokenizerStep> steps, std::string_view text,
                         bool starts_input,
                         absl::FunctionRef<absl::Status(std::string_view)> visit);

}  // namespace tandem
