#include "router/text/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <cstdint>
#include <utility>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "router/text/tokenizer/unicode.h"

namespace tandem {
namespace {

// One thread's working memory for matching.
struct Matcher {
  Matcher() {
    CHECK(data != nullptr && context != nullptr);
    pcre2_jit_stack_assign(context, nullptr, stack);
  }
  Matcher(const Matcher&) = delete;
  Matcher& operator=(const Matcher&) = delete;
  ~Matcher() {
    pcre2_jit_stack_free(stack);
    pcre2_match_context_free(context);
    pcre2_match_data_free(data);
  }

  pcre2_match_data* data = pcre2_match_data_create(1, nullptr);
  pcre2_match_context* context = pcre2_match_context_create(nullptr);
  pcre2_jit_stack* stack = pcre2_jit_stack_create(32 << 10, 64 << 20, nullptr);
};

std::string ErrorText(int code) {
  PCRE2_UCHAR text[256] = {};
  pcre2_get_error_message(code, text, sizeof(text));
  return reinterpret_cast<const char*>(text);
}

absl::StatusOr<std::string> Translate(std::string_view source) {
  const auto refuse = [source](std::string_view construct) {
    return absl::UnimplementedError(
        absl::StrCat("the pattern `", source, "` uses `", construct, "`, which is not supported"));
  };
  std::string result;
  for (size_t at = 0; at < source.size();) {
    const std::string_view rest = source.substr(at);
    const std::string_view escape = rest.substr(0, rest[0] == '\\' ? 2 : 1);
    size_t size = escape.size();
    if (escape == "\\s" || escape == "\\S") {
      // PCRE2's own \s also matches U+180E.
      result += escape == "\\s" ? "\\p{White_Space}" : "\\P{White_Space}";
    } else if (rest.starts_with("\\p{") || rest.starts_with("\\P{")) {
      size = std::min(rest.find('}'), rest.size() - 1) + 1;
      const size_t name_at = rest.substr(3).starts_with('^') ? 4 : 3;
      // A bare script name would include the script's extensions in PCRE2.
      const bool is_script = size > name_at + 3;
      absl::StrAppend(&result, rest.substr(0, name_at), is_script ? "sc:" : "",
                      rest.substr(name_at, size - name_at));
    } else if (size == 2 && std::string_view("wWbBhHvVQ").find(escape[1]) != std::string::npos) {
      return refuse(escape);
    } else if (rest.starts_with("(?m")) {
      return refuse("(?m");
    } else if (rest.starts_with("}+") && at > 0 && source[at - 1] >= '0' && source[at - 1] <= '9') {
      return refuse("{n,m}+");
    } else {
      result += escape;
    }
    at += size;
  }
  return result;
}

}  // namespace

Pattern Pattern::Literal(std::string text) {
  CHECK(!text.empty());
  Pattern pattern;
  pattern.source_ = std::move(text);
  return pattern;
}

absl::StatusOr<Pattern> Pattern::Regex(std::string_view source) {
  ASSIGN_OR_RETURN(const std::string translated, Translate(source));
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(
      reinterpret_cast<PCRE2_SPTR>(translated.data()), translated.size(),
      PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_ALT_EXTENDED_CLASS | PCRE2_NEVER_BACKSLASH_C,
      &error, &offset, nullptr);
  if (code == nullptr) {
    return absl::InvalidArgumentError(
        absl::StrCat("the pattern `", source, "` does not compile: ", ErrorText(error)));
  }
  // Where executable memory is denied this fails, and matching is interpreted.
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
  Pattern pattern;
  pattern.source_ = source;
  pattern.code_.reset(code, pcre2_code_free);
  return pattern;
}

absl::Status Pattern::ForEachMatch(std::string_view text,
                                   absl::FunctionRef<absl::Status(TextSpan)> visit) const {
  if (code_ == nullptr) {
    for (size_t at = 0; (at = text.find(source_, at)) != text.npos; at += source_.size()) {
      RETURN_IF_ERROR(visit({at, at + source_.size()}));
    }
    return absl::OkStatus();
  }
  // `visit` may match too, so nothing is kept in the matcher across a visit.
  thread_local Matcher matcher;
  const uint32_t step_limit = std::min<size_t>(10'000'000 + 16 * text.size(), UINT32_MAX);
  size_t last_end = text.npos;
  for (size_t at = 0; at < text.size();) {
    pcre2_set_match_limit(matcher.context, step_limit);
    const int result =
        pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), at,
                    PCRE2_NO_UTF_CHECK, matcher.data, matcher.context);
    if (result == PCRE2_ERROR_NOMATCH) break;
    if (result < 0) {
      return absl::InvalidArgumentError(absl::StrCat("the tokenizer's pattern `", source_,
                                                     "` fails on this text: ", ErrorText(result)));
    }
    const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(matcher.data);
    const TextSpan match{bounds[0], bounds[1]};
    if (match.end == last_end) {
      at += FirstChar(text.substr(at)).size;
      continue;
    }
    RETURN_IF_ERROR(visit(match));
    at = last_end = match.end;
  }
  return absl::OkStatus();
}

}  // namespace tandem
