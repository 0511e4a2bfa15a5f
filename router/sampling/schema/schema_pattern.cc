#include "router/sampling/schema/schema_pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string>

#include "absl/log/check.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

namespace tandem {
namespace {

constexpr uint32_t kBacktrackingKibibytes = 16 << 10;

// The insides of character classes for ECMAScript's \s and \S, which go beyond ASCII.
constexpr std::string_view kSpaces =
    R"(\t-\r \u00a0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff)";
constexpr std::string_view kNonSpaces =
    R"(\u0000-\u0008\u000e-\u001f!-\u009f\u00a1-\u167f\u1681-\u1fff\u200b-\u2027\u202a-\u202e)"
    R"(\u2030-\u205e\u2060-\u2fff\u3001-\ufefe\uff00-\u{10ffff})";

bool StartsWithClassEscape(std::string_view text) {
  return text.size() > 1 && text[0] == '\\' &&
         std::string_view("dDsSwW").find(text[1]) != std::string_view::npos;
}

// Rewrites what PCRE2 would read otherwise than ECMAScript does.
std::string ToPcre(std::string_view source) {
  std::string result;
  bool in_class = false;
  std::string_view previous;
  while (!source.empty()) {
    const std::string_view item = source.substr(0, source[0] == '\\' ? 2 : 1);
    source.remove_prefix(item.size());
    if (item == "\\s" || item == "\\S") {
      const std::string_view ranges = item == "\\s" ? kSpaces : kNonSpaces;
      absl::StrAppend(&result, in_class ? "" : "[", ranges, in_class ? "" : "]");
    } else if (item == "\\v") {
      result += "\\u000b";
    } else if (item == "." && !in_class) {
      result += R"([^\n\r\u2028\u2029])";
    } else if (item == "[" && in_class) {
      result += "\\[";
    } else if (item == "-" && in_class &&
               (StartsWithClassEscape(previous) || StartsWithClassEscape(source))) {
      result += "\\-";
    } else {
      result += item;
      if (item == "[" || item == "]") in_class = item == "[";
    }
    previous = item;
  }
  return absl::StrReplaceAll(result, {{"\\p{Letter}", "\\p{L}"},
                                      {"\\p{Lowercase_Letter}", "\\p{Ll}"},
                                      {"\\p{Uppercase_Letter}", "\\p{Lu}"},
                                      {"\\p{Number}", "\\p{N}"},
                                      {"\\p{digit}", "\\p{Nd}"}});
}

// The largest m among the counts {m} and {m,n}.
int64_t LargestLeastCount(std::string_view source) {
  constexpr int64_t kLargestCount = 65535;  // PCRE2 takes no more.
  int64_t largest = 0;
  for (size_t at = source.find('{'); at != source.npos; at = source.find('{', at)) {
    int64_t count = 0;
    for (++at; at < source.size() && absl::ascii_isdigit(source[at]); ++at) {
      count = std::min(count * 10 + (source[at] - '0'), kLargestCount);
    }
    largest = std::max(largest, count);
  }
  return largest;
}

// A class tries its Unicode properties one by one, and backtracking copies a frame that grows with
// the number of groups.
int64_t WeightOfStep(std::string_view source, const pcre2_code* code) {
  constexpr size_t kFrameBytesPerStep = 1024;
  size_t frame_bytes = 0;
  pcre2_pattern_info(code, PCRE2_INFO_FRAMESIZE, &frame_bytes);
  int64_t weight = 1 + frame_bytes / kFrameBytesPerStep;
  for (size_t at = 1; at < source.size(); ++at) {
    if (source[at - 1] == '\\' && absl::ascii_tolower(source[at]) == 'p') ++weight;
  }
  return weight;
}

struct MatchMeter {
  StepBudget& budget;
  int64_t longest_failure;
  int64_t weight;
  int64_t position = 0;
};

// PCRE2 calls this before each item of the pattern. Its own limit would not do: that starts again
// at each position of the text, and does not count the characters that a repeat runs over.
int ChargeForItem(pcre2_callout_block* block, void* data) {
  MatchMeter& meter = *static_cast<MatchMeter*>(data);
  const auto position = static_cast<int64_t>(block->current_position);
  const int64_t remaining = static_cast<int64_t>(block->subject_length) - position;
  const int64_t bytes =
      std::abs(position - meter.position) + std::min(meter.longest_failure, remaining);
  meter.position = position;
  const int64_t steps = meter.weight * (1 + bytes / StepBudget::kBytesPerStep);
  return meter.budget.Spend(steps) ? 0 : PCRE2_ERROR_CALLOUT;
}

}  // namespace

absl::StatusOr<SchemaPattern> SchemaPattern::Compile(std::string_view source) {
  const std::string translated = ToPcre(source);
  const std::unique_ptr<pcre2_compile_context, void (*)(pcre2_compile_context*)> context(
      pcre2_compile_context_create(nullptr), pcre2_compile_context_free);
  CHECK(context != nullptr);
  pcre2_set_compile_extra_options(context.get(),
                                  PCRE2_EXTRA_ALT_BSUX | PCRE2_EXTRA_ALLOW_SURROGATE_ESCAPES);
  constexpr uint32_t kOptions = PCRE2_UTF | PCRE2_DOLLAR_ENDONLY | PCRE2_ALLOW_EMPTY_CLASS |
                                PCRE2_MATCH_UNSET_BACKREF | PCRE2_NEVER_BACKSLASH_C |
                                PCRE2_AUTO_CALLOUT;
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(translated.data()),
                                   translated.size(), kOptions, &error, &offset, context.get());
  if (code == nullptr) {
    std::array<PCRE2_UCHAR, 256> message{};
    pcre2_get_error_message(error, message.data(), message.size());
    return absl::InvalidArgumentError(reinterpret_cast<const char*>(message.data()));
  }
  SchemaPattern pattern;
  pattern.code_.reset(code, pcre2_code_free);
  uint32_t backreferences = 0;
  pcre2_pattern_info(code, PCRE2_INFO_BACKREFMAX, &backreferences);
  pattern.longest_failure_ = backreferences > 0 ? INT32_MAX : LargestLeastCount(source);
  pattern.weight_ = WeightOfStep(source, code);
  return pattern;
}

bool SchemaPattern::IsFoundIn(std::string_view text, StepBudget& budget) const {
  constexpr int64_t kStepsToStart = 8;
  if (!budget.Spend(kStepsToStart) || !budget.SpendOnBytes(weight_ * text.size())) return false;
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> data(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const std::unique_ptr<pcre2_match_context, void (*)(pcre2_match_context*)> context(
      pcre2_match_context_create(nullptr), pcre2_match_context_free);
  CHECK(data != nullptr && context != nullptr);
  MatchMeter meter = {budget, longest_failure_, weight_};
  pcre2_set_callout(context.get(), ChargeForItem, &meter);
  pcre2_set_heap_limit(context.get(), kBacktrackingKibibytes);
  const int result = pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()),
                                 text.size(), 0, 0, data.get(), context.get());
  if (result < 0 && result != PCRE2_ERROR_NOMATCH) budget.Exhaust();
  return result >= 0;
}

size_t SchemaPattern::bytes() const {
  size_t size = 0;
  pcre2_pattern_info(code_.get(), PCRE2_INFO_SIZE, &size);
  return size;
}

}  // namespace tandem
