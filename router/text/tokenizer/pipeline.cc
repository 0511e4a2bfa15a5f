#include "router/text/tokenizer/pipeline.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"

namespace tandem {
namespace {

// No published normalizer grows a text as much; a chain of replacements could exhaust memory.
constexpr size_t kMaxGrowth = 64;

// Builds a changed copy of a marked text from replacements given left to right.
class Rewriter {
 public:
  explicit Rewriter(const MarkedText& source)
      : source_(source), result_{.literal_spans = source.literal_spans} {}

  void Replace(TextSpan old, std::string_view content) {
    CopyUpTo(old.begin);
    for (; edge_ < 2 * result_.literal_spans.size() && Edge() < old.end; ++edge_) {
      const bool ends_inside = edge_ % 2 == 1 && Edge() > old.begin;
      Edge() = result_.text.size() + (ends_inside ? content.size() : 0);
    }
    result_.text += content;
    copied_ = old.end;
  }

  size_t size() const { return result_.text.size(); }

  MarkedText Finish() && {
    CopyUpTo(source_.text.size());
    for (; edge_ < 2 * result_.literal_spans.size(); ++edge_) Edge() = result_.text.size();
    return std::move(result_);
  }

 private:
  size_t& Edge() {
    TextSpan& span = result_.literal_spans[edge_ / 2];
    return edge_ % 2 == 0 ? span.begin : span.end;
  }

  void CopyUpTo(size_t end) {
    for (; edge_ < 2 * result_.literal_spans.size() && Edge() < end; ++edge_) {
      Edge() = Edge() - copied_ + result_.text.size();
    }
    result_.text.append(source_.text, copied_, end - copied_);
  }

  const MarkedText& source_;
  MarkedText result_;
  size_t copied_ = 0;  // How many bytes of the source have been copied or replaced.
  size_t edge_ = 0;    // The first begin or end of a span that is still a source offset.
};

// Nothing combines with what precedes an ASCII character, so only the other runs need work.
void RewriteToNormalForm(std::string_view text, NormalForm form, Rewriter& rewriter) {
  for (size_t at = 0; at < text.size(); ++at) {
    if (absl::ascii_isascii(text[at])) continue;
    const size_t begin = at == 0 ? 0 : at - 1;
    while (at < text.size() && !absl::ascii_isascii(text[at])) ++at;
    const std::string_view before = text.substr(begin, at - begin);
    const std::string after = ToNormalForm(before, form);
    if (before == after) continue;
    const size_t same = std::ranges::mismatch(before, after).in1 - before.begin();
    rewriter.Replace({begin + same, at}, std::string_view(after).substr(same));
  }
}

bool JoinsPrevious(SplitStep::Behavior behavior, bool previous_matched, bool matched) {
  switch (behavior) {
    case SplitStep::kMergedWithPrevious:
      return matched && !previous_matched;
    case SplitStep::kMergedWithNext:
      return previous_matched && !matched;
    case SplitStep::kContiguous:
      return matched == previous_matched;
    default:
      return false;
  }
}

absl::Status Split(const SplitStep& step, std::string_view text,
                   absl::FunctionRef<absl::Status(TextSpan)> visit) {
  TextSpan word;
  bool previous_matched = false;
  // Takes the stretch from the end of the last one up to `end`.
  const auto take = [&](size_t end, bool matched) -> absl::Status {
    if (!JoinsPrevious(step.behavior, previous_matched, matched)) {
      RETURN_IF_ERROR(visit(word));
      word.begin = word.end;
    }
    word.end = end;
    if (matched && step.behavior == SplitStep::kRemoved) word.begin = end;
    previous_matched = matched;
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(step.pattern.ForEachMatch(text, [&](TextSpan match) -> absl::Status {
    if (match.begin > word.end) {
      RETURN_IF_ERROR(take(match.begin, step.invert));
    }
    return take(match.end, !step.invert);
  }));
  if (word.end < text.size()) {
    RETURN_IF_ERROR(take(text.size(), step.invert));
  }
  return visit(word);
}

}  // namespace

absl::Status Normalize(std::span<const NormalizerStep> steps, MarkedText& text) {
  const size_t max_size = kMaxGrowth * (text.text.size() + 16);
  for (const NormalizerStep& step : steps) {
    if (text.text.empty()) break;
    Rewriter rewriter(text);
    const auto check_size = [&] {
      if (rewriter.size() <= max_size) return absl::OkStatus();
      return absl::InvalidArgumentError("the tokenizer's normalizer grows the text without bound");
    };
    if (const auto* form = std::get_if<NormalForm>(&step)) {
      RewriteToNormalForm(text.text, *form, rewriter);
    } else if (const auto* prepend = std::get_if<PrependStep>(&step)) {
      rewriter.Replace({0, 0}, prepend->prefix);
    } else {
      const auto& replace = std::get<ReplaceStep>(step);
      RETURN_IF_ERROR(replace.pattern.ForEachMatch(text.text, [&](TextSpan match) {
        rewriter.Replace(match, replace.content);
        return check_size();
      }));
    }
    RETURN_IF_ERROR(check_size());
    text = std::move(rewriter).Finish();
  }
  return absl::OkStatus();
}

absl::Status PreTokenize(std::span<const PreTokenizerStep> steps, std::string_view text,
                         bool starts_input,
                         absl::FunctionRef<absl::Status(std::string_view)> visit) {
  if (text.empty()) return absl::OkStatus();
  if (steps.empty()) return visit(text);
  if (const auto* split = std::get_if<SplitStep>(&steps.front())) {
    return Split(*split, text, [&](TextSpan word) {
      return PreTokenize(steps.subspan(1), text.substr(word.begin, word.end - word.begin),
                         starts_input && word.begin == 0, visit);
    });
  }
  const auto& mark = std::get<MarkSpacesStep>(steps.front());
  std::string marked = absl::StrReplaceAll(text, {{" ", mark.marker}});
  const bool prepend = mark.prepend == MarkSpacesStep::kAlways ||
                       (mark.prepend == MarkSpacesStep::kFirst && starts_input);
  if (prepend && !marked.starts_with(mark.marker)) marked.insert(0, mark.marker);
  return PreTokenize(steps.subspan(1), marked, starts_input, visit);
}

}  // namespace tandem
