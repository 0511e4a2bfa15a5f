#pragma once

#include <optional>
#include <string_view>

#include "absl/status/statusor.h"
#include "proto/runtime/files.h"
#include "router/sampling/grammar/grammar.h"
#include "router/text/output/output_format.h"

namespace tandem {

// The grammar of a whole output, if it needs one: any reasoning is free, and what follows is the
// required calls, an answer that fits the request's own `constraint`, or calls of strict tools.
absl::StatusOr<std::optional<GrammarSpec>> OutputGrammar(const OutputPlan& plan,
                                                         std::optional<GrammarSpec> constraint);

// The grammar compiler's errors about a structural tag name the field `tools`. This makes them name
// the `constraint` that OutputGrammar wrapped in such a tag.
absl::Status BlameConstraint(const absl::Status& error, GrammarSpec::Kind constraint,
                             bool has_tools);

// Parts of XGrammar's structural tags.
Json ArgumentsFormat(const Tool& tool);
Json TextFormat(std::string_view text);
Json RegexFormat(std::string_view pattern);
Json TagFormat(std::string_view begin, const Json& content, std::string_view end);
Json SequenceFormat(const Json& first, const Json& second);
Json OptionalFormat(const Json& content);
Json EitherFormat(const Json& first, const Json& second);

}  // namespace tandem
