#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "router/text/marked_text.h"

struct pcre2_real_code_8;

namespace tandem {

// A fixed string or a regular expression to search for. Thread-safe.
class Pattern {
 public:
  // `text` must not be empty.
  static Pattern Literal(std::string text);
  // `source` is in Oniguruma's dialect, as tokenizer files are. A construct that PCRE2 would read
  // differently is translated or refused.
  static absl::StatusOr<Pattern> Regex(std::string_view source);

  // Visits the matches in `text`, which must be valid UTF-8, from left to right. Fails if `visit`
  // does, or if the expression backtracks without bound.
  absl::Status ForEachMatch(std::string_view text,
                            absl::FunctionRef<absl::Status(TextSpan)> visit) const;

 private:
  Pattern() = default;

  std::string source_;
  std::shared_ptr<pcre2_real_code_8> code_;  // Null for a fixed string.
};

}  // namespace tandem
