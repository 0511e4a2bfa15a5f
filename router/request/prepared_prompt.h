#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "router/request/served_model.h"
#include "router/sampling/grammar/grammar.h"
#include "router/sampling/token_rules.h"
#include "router/text/output/output_format.h"
#include "router/text/tokenizer/stop_matcher.h"
#include "tandem/v1/inference.pb.h"

namespace tandem {

// What all the choices of a request have in common: its prompt, checked and tokenized, and the
// rules of its output. It never changes, so any thread may read it.
struct PreparedPrompt {
  // Slow work, to be done off the serving threads. A prompt longer than `context_length` is refused
  // without being tokenized to its end. A `context_length` of 0 means that it is not known yet.
  static absl::StatusOr<std::shared_ptr<const PreparedPrompt>> Make(
      const v1::GenerateRequest& request, const ServedModel& model, uint32_t context_length);

  // The memory that this holds.
  size_t bytes() const;

  std::vector<TokenId> tokens;
  std::optional<int64_t> unix_time;  // What a chat's template saw.
  bool starts_text = false;          // The output begins a text, as a Detokenizer means it.
  OutputPlan plan;
  std::shared_ptr<const StopTable> stops;
  std::vector<TokenId> end_tokens;
  uint32_t min_tokens = 0;
  std::optional<uint32_t> max_tokens;
  std::shared_ptr<const TokenRules> rules;
  std::optional<GrammarSpec> grammar;
  std::optional<GrammarSpec::Kind> constraint_kind;  // Of the request's own part in `grammar`.
};

}  // namespace tandem
