#include "router/text/output/output_grammar.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace tandem {
namespace {

absl::StatusOr<Json> ConstraintFormat(const GrammarSpec& constraint) {
  switch (constraint.kind) {
    case GrammarSpec::Kind::kJsonSchema: {
      ASSIGN_OR_RETURN(const Json schema, ParseJson(constraint.text, "json_schema"));
      return SchemaFormat(schema);
    }
    case GrammarSpec::Kind::kRegex:
      return Json{{"type", "regex"}, {"pattern", constraint.text}};
    case GrammarSpec::Kind::kEbnf:
      return Json{{"type", "grammar"}, {"grammar", constraint.text}};
    case GrammarSpec::Kind::kStructuralTag:
      break;
  }
  return absl::InternalError("a request's constraint cannot be a structural tag");
}

// The tools as they hold when the model decides: only a strict one keeps its schema.
std::vector<Tool> Loosen(std::vector<Tool> tools) {
  for (Tool& tool : tools) {
    if (!tool.strict) tool.schema = R"({"type":"object","additionalProperties":true})";
  }
  return tools;
}

Json AfterReasoning(Reasoning reasoning, const Json& answer) {
  if (reasoning == Reasoning::kNone) return answer;
  const bool optional = reasoning == Reasoning::kPossible;
  const Json thought = SequenceFormat({{"type", "tag"},
                                       {"begin", optional ? kThinkOpen : ""},
                                       {"content", {{"type", "any_text"}}},
                                       {"end", kThinkClose}},
                                      {{"type", "regex"}, {"pattern", R"(\n{0,2})"}});
  return SequenceFormat(optional ? Json{{"type", "optional"}, {"content", thought}} : thought,
                        answer);
}

}  // namespace

absl::StatusOr<std::optional<GrammarSpec>> OutputGrammar(const OutputPlan& plan,
                                                         std::optional<GrammarSpec> constraint) {
  Json answer;
  if (plan.call_required) {
    if (constraint) {
      return absl::InvalidArgumentError(
          "constraint conflicts with tool_choice, which requires a call; drop one of them");
    }
    answer = plan.calls->CallsGrammar(plan.tools, plan.single_call);
  } else if (constraint) {
    if (!plan.calls && plan.reasoning == Reasoning::kNone) return constraint;
    if (!plan.calls && plan.reasoning != Reasoning::kPossible) {
      constraint->after = kThinkClose;
      return constraint;
    }
    ASSIGN_OR_RETURN(answer, ConstraintFormat(*constraint));
    if (plan.calls) {
      answer = EitherFormat(answer, plan.calls->CallsGrammar(Loosen(plan.tools), plan.single_call));
    }
  } else if (std::ranges::any_of(plan.tools, &Tool::strict)) {
    answer = plan.calls->AnswerGrammar(Loosen(plan.tools));
  } else {
    return std::nullopt;
  }
  const Json tag = {{"type", "structural_tag"}, {"format", AfterReasoning(plan.reasoning, answer)}};
  return GrammarSpec{.kind = GrammarSpec::Kind::kStructuralTag,
                     .text = tag.dump(-1, ' ', false, Json::error_handler_t::replace)};
}

absl::Status BlameConstraint(const absl::Status& error, GrammarSpec::Kind constraint,
                             bool has_tools) {
  std::string_view message = error.message();
  if (!absl::ConsumePrefix(&message, "tools:")) return error;
  const std::string_view field = constraint == GrammarSpec::Kind::kJsonSchema ? "json_schema"
                                 : constraint == GrammarSpec::Kind::kRegex    ? "regex"
                                                                              : "grammar";
  return {error.code(), absl::StrCat(field, has_tools ? " or tools:" : ":", message)};
}

Json SchemaFormat(const Json& schema) { return {{"type", "json_schema"}, {"json_schema", schema}}; }

Json SequenceFormat(const Json& first, const Json& second) {
  return {{"type", "sequence"}, {"elements", Json::array({first, second})}};
}

Json EitherFormat(const Json& first, const Json& second) {
  return {{"type", "or"}, {"elements", Json::array({first, second})}};
}

}  // namespace tandem
